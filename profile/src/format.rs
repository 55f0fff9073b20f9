//! The file of one rank, in JSON Lines: a [`Header`], then one record on each line, then `"end"`.
//!
//! What matters most comes first, so that a file that is cut short still says something. Times are in
//! nanoseconds, moments count from [`Header::started`], and ranks are those of `MPI_COMM_WORLD`.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::{self, Write},
    ops::AddAssign,
};

use rsrdma_source::{Binary, Location, PythonLine};
use serde::{Deserialize, Serialize};

/// Changes when an older reader would misread the files. Version 1 had no command, no Python and no remade windows.
pub const VERSION: u32 = 2;

/// How the names of the files end.
pub const EXTENSION: &str = "jsonl";

/// The name of a call or a protocol.
pub type Name = Cow<'static, str>;

/// The part of the first line that is the same in every version.
#[derive(Serialize, Deserialize)]
struct Version {
    rsrdma_profile: u32,
}

/// Whose file this is, and how much time it covers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The launcher's name for the job.
    pub job: String,
    /// This rank.
    pub rank: u32,
    /// The size of the job.
    pub ranks: u32,
    /// The rank's host.
    pub host: String,
    /// The rank's program.
    pub program: String,
    /// Its command line.
    #[serde(default)]
    pub command: Vec<String>,
    /// When `MPI_Init` loaded the component, since 1970.
    pub started: u64,
    /// When the first window was there.
    pub first_window: Option<u64>,
    /// When the file was written.
    pub elapsed: u64,
    /// The time in one-sided calls.
    pub nanos: u64,
    /// Whether the rank had called `MPI_Finalize`.
    pub finalized: bool,
}

/// What some calls add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// All calls.
    pub calls: u64,
    /// Those that move data.
    pub operations: u64,
    /// The bytes of target memory that they cover.
    pub bytes: u64,
    /// The time in all calls.
    pub nanos: u64,
    /// The time in those that complete operations or synchronise.
    pub waiting: u64,
}

impl AddAssign for Totals {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.operations = self.operations.saturating_add(other.operations);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.nanos = self.nanos.saturating_add(other.nanos);
        self.waiting = self.waiting.saturating_add(other.waiting);
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|totals| sum += totals);
        sum
    }
}

/// The calls of one kind on a window. A flush counts under the protocol and size of what it completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// Such as `MPI_Put`.
    pub call: Name,
    /// The protocol, and the power of two that the size rounds up to.
    pub transfer: Option<(Name, u64)>,
    /// Their sums.
    pub totals: Totals,
}

/// A costly way to use a window that one rank can see for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Habit {
    /// A flush or unlock that waits for a single small operation.
    RoundTrip,
    /// An operation whose datatype is new, but equal to an earlier one.
    RebuiltDatatype,
    /// An operation, or its flush, that shareable memory would have made a load or a store.
    PrivateMemory,
    /// One of a long run of small operations, which an indexed call could take together.
    OneByOne,
    /// A window that was made where another had been made and freed. Its time is its constructor's and `MPI_Win_free`'s.
    RemadeWindow,
}

/// The windows that have one name, or that have none and were made at one place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Windows {
    /// From `MPI_Win_set_name`, or empty.
    pub name: String,
    /// Where the first was made. With no name either, these are the windows that there was no room for.
    pub stack: Stack,
    /// How many there were.
    pub count: u64,
    /// Their calls.
    pub rows: Vec<Row>,
    /// What each habit cost.
    pub habits: BTreeMap<Habit, Totals>,
    /// The requests that found a lock taken, by the rank that has the lock. One host's requests are counted
    /// by their origin, and the others by their target.
    pub locks: BTreeMap<u32, Totals>,
}

/// What a frame is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Object {
    /// An executable or a shared library.
    Binary(Binary),
    /// A function of Python.
    #[allow(missing_docs)]
    Python { file: String, function: String },
}

/// Frames from the caller of MPI outwards: an index of [`Profile::objects`], and a return address or a line in that.
pub type Stack = Vec<(u32, u64)>;

/// The time at one call site, as estimated from samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// What was called.
    pub call: Name,
    /// From where. It is empty for the sites that there was no room for.
    pub stack: Stack,
    /// The habits that those calls showed.
    pub habits: Vec<Habit>,
    /// The estimate.
    pub nanos: u64,
}

/// One call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// What was called.
    pub call: Name,
    /// When.
    pub start: u64,
    /// For how long.
    pub nanos: u64,
    /// By which thread, in the order of their first calls.
    pub thread: u32,
    /// An index of [`Profile::windows`].
    pub window: Option<usize>,
    /// The rank that it named.
    pub target: Option<u32>,
}

/// The time in calls in each of a row of equal intervals, as estimated from samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// The length of an interval.
    pub interval: u64,
    /// The estimates.
    pub nanos: Vec<u64>,
}

/// All that one rank has recorded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// The first line.
    pub header: Header,
    /// What stacks refer to.
    pub objects: Vec<Object>,
    /// Every call, by window.
    pub windows: Vec<Windows>,
    /// The calls that had not returned when the file was written.
    pub unfinished: Vec<Span>,
    /// Operations and their flushes, by target.
    pub targets: Vec<(u32, Totals)>,
    /// Where the time was spent.
    pub sites: Vec<Site>,
    /// When it was spent.
    pub activity: Activity,
    /// The longest calls.
    pub spans: Vec<Span>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Object(Object),
    Windows(Windows),
    Unfinished(Span),
    Target(u32, Totals),
    Site(Site),
    Activity(Activity),
    Span(Span),
    End,
}

/// What is wrong with a file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    /// It ends too soon.
    #[error("is cut short")]
    Cut,
    /// A line makes no sense.
    #[error("is damaged on line {0}")]
    Line(usize),
    /// Its first line is something else.
    #[error("is not a profile")]
    Foreign,
    /// Another release wrote it.
    #[error("has format version {0}, and this rsrdma reads versions up to {VERSION}")]
    Version(u32),
}

impl Damage {
    fn of(error: &serde_json::Error) -> Self {
        if error.is_eof() { Self::Cut } else { Self::Line(error.line()) }
    }
}

impl Profile {
    /// A name that no other rank's file has, even among the jobs that `MPI_Comm_spawn` starts.
    pub fn file_name(&self) -> String {
        let job = self.header.job.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        format!("job-{job}-rank-{}.{EXTENSION}", self.header.rank)
    }

    /// The frames of one of its stacks, up to any whose object is missing.
    pub fn locate(&self, stack: &Stack) -> impl Iterator<Item = Location> {
        stack.iter().map_while(|&(index, place)| {
            Some(match self.objects.get(index as usize)?.clone() {
                Object::Binary(binary) => Location::Call(binary, place),
                Object::Python { file, function } => {
                    Location::Python(PythonLine { file, function, line: place.try_into().ok()? })
                }
            })
        })
    }

    /// Writes the file.
    pub fn write(self, mut file: impl Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct FirstLine {
            #[serde(flatten)]
            version: Version,
            #[serde(flatten)]
            header: Header,
        }
        let version = Version { rsrdma_profile: VERSION };
        serde_json::to_writer(&mut file, &FirstLine { version, header: self.header })?;
        let records = (self.objects.into_iter().map(Record::Object))
            .chain(self.windows.into_iter().map(Record::Windows))
            .chain(self.unfinished.into_iter().map(Record::Unfinished))
            .chain(self.targets.into_iter().map(|(rank, totals)| Record::Target(rank, totals)))
            .chain(self.sites.into_iter().map(Record::Site))
            .chain([Record::Activity(self.activity)])
            .chain(self.spans.into_iter().map(Record::Span));
        for record in records.chain([Record::End]) {
            file.write_all(b"\n")?;
            serde_json::to_writer(&mut file, &record)?;
        }
        file.write_all(b"\n")?;
        file.flush()
    }

    /// Reads a file up to any damage, and fails only if that is in its first line.
    pub fn read(file: &[u8]) -> Result<(Self, Option<Damage>), Damage> {
        let mut json = serde_json::Deserializer::from_slice(file);
        match Version::deserialize(&mut json) {
            Ok(Version { rsrdma_profile: 1..=VERSION }) => {}
            Ok(other) => return Err(Damage::Version(other.rsrdma_profile)),
            Err(error) => return Err(if error.is_eof() { Damage::Cut } else { Damage::Foreign }),
        }
        let mut json = serde_json::Deserializer::from_slice(file);
        let header = Header::deserialize(&mut json).map_err(|error| Damage::of(&error))?;
        if header.rank >= header.ranks {
            return Err(Damage::Line(1));
        }
        let mut profile = Self { header, ..Self::default() };
        loop {
            match Record::deserialize(&mut json) {
                Ok(Record::Object(object)) => profile.objects.push(object),
                Ok(Record::Windows(windows)) => profile.windows.push(windows),
                Ok(Record::Unfinished(span)) => profile.unfinished.push(span),
                Ok(Record::Target(rank, totals)) => profile.targets.push((rank, totals)),
                Ok(Record::Site(site)) => profile.sites.push(site),
                Ok(Record::Activity(activity)) => profile.activity = activity,
                Ok(Record::Span(span)) => profile.spans.push(span),
                Ok(Record::End) => {
                    return Ok((profile, json.end().err().map(|error| Damage::of(&error))));
                }
                Err(error) => return Ok((profile, Some(Damage::of(&error)))),
            }
        }
    }
}
