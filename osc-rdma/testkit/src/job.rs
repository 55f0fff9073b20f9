//! Ranks as threads, each with an engine of its own.

use std::{
    any::Any,
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fastrand::Rng;
use osc_rdma::{
    Collective, Config, Engine, Error, Platform, Runtime,
    btl::Driver,
    memory::{SharedMemory, Span},
};

use crate::{
    Scaffolding, Watchdog,
    sim::{
        SimDevice, TraceEvent,
        scheduler::{self, ScheduledThread, Scheduler},
    },
    time_limit,
    turns::Turns,
};

/// What one process has to work with.
pub struct Equipment {
    /// In order of preference.
    pub drivers: Vec<Box<dyn Driver>>,
    /// Where its windows get memory that peers can map.
    pub shared_memory: Option<Arc<dyn SharedMemory>>,
    /// Whether the first driver's BTL must offer writes and reads, or must not.
    pub has_transfers: bool,
    /// Likewise for atomics.
    pub has_atomics: bool,
}

/// The transports under test.
pub trait Subject: Sync {
    /// Makes the equipment of a new process.
    fn equip(&self, rank: usize) -> Equipment;

    /// The host that a rank is on.
    fn host(&self, _rank: usize) -> u64 {
        0
    }
}

/// All ranks on one host.
impl<F: Fn(usize) -> Equipment + Sync> Subject for F {
    fn equip(&self, rank: usize) -> Equipment {
        self(rank)
    }
}

type Configure<'a> = dyn Fn(usize, &mut Config) + Sync + 'a;

/// Some ranks, about to be started.
pub struct Job<'a> {
    subject: &'a dyn Subject,
    ranks: usize,
    threaded: bool,
    in_turns: bool,
    /// One bit for each of the first ranks.
    devices: u64,
    configure: Box<Configure<'a>>,
}

/// One collective under way.
struct Gathering {
    parts: Vec<Option<Vec<u8>>>,
    missing: usize,
    whole: Arc<OnceLock<Vec<u8>>>,
}

/// What the ranks of a job have in common. It stands in for MPI.
struct World {
    ranks: usize,
    threaded: bool,
    scheduler: Option<Arc<Scheduler>>,
    turns: Option<Turns>,
    /// The most ranks of a group that [is small](Collective::is_small).
    small: usize,
    start: Instant,
    deadline: Instant,
    has_failed: AtomicBool,
    /// By the name of the group.
    gatherings: Mutex<HashMap<usize, Gathering>>,
    warnings: Mutex<Vec<String>>,
    /// Buffers that operations may still touch if a rank has failed.
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
}

/// Unwinds a rank without a message of its own.
struct AnotherRankFailed;

/// Sleeps on the scheduler's clock if this thread is scheduled, and else on the real one.
fn sleep(duration: Duration) {
    if !scheduler::try_sleep(duration, || false) {
        thread::sleep(duration);
    }
}

impl World {
    fn add_thread(&self) -> Option<ScheduledThread> {
        self.scheduler.as_ref().map(Scheduler::add_thread)
    }
}

impl Runtime for World {
    fn progress(&self) {
        if self.has_failed.load(SeqCst) {
            panic::resume_unwind(Box::new(AnotherRankFailed));
        }
        assert!(Instant::now() < self.deadline, "the job hangs");
        self.turns.as_ref().map_or_else(scheduler::yield_now, Turns::pass);
    }

    fn is_threaded(&self) -> bool {
        self.threaded
    }

    fn spawn_progress_thread(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        let scheduled = self.add_thread();
        thread::Builder::new().name("progress".into()).spawn(move || {
            let _entered = scheduled.map(ScheduledThread::enter);
            work();
        })
    }

    fn now(&self) -> Duration {
        self.scheduler.as_ref().map_or_else(|| self.start.elapsed(), |scheduler| scheduler.now())
    }

    fn yield_now(&self) {
        if self.turns.is_none() {
            scheduler::yield_now();
        }
    }

    fn warn(&self, message: &str) {
        self.warnings.lock().unwrap().push(message.into());
    }
}

impl<'a> Job<'a> {
    /// A job with the default configuration.
    pub fn new(subject: &'a dyn Subject, ranks: usize) -> Self {
        Self {
            subject,
            ranks,
            threaded: false,
            in_turns: false,
            devices: 0,
            configure: Box::new(|_, _| ()),
        }
    }

    /// Says whether the ranks' threads may be in a window at once.
    pub fn threaded(self, threaded: bool) -> Self {
        Self { threaded, ..self }
    }

    /// Has [`run`](Self::run) give each rank a turn until it waits, since thousands that race would starve the
    /// few that have work. They must start no thread.
    pub fn in_turns(self) -> Self {
        Self { in_turns: true, ..self }
    }

    /// Gives a simulated device to each rank whose bit is set.
    pub fn devices(self, devices: u64) -> Self {
        Self { devices, ..self }
    }

    /// Changes the configuration of each rank.
    pub fn configure(self, configure: impl Fn(usize, &mut Config) + Sync + 'a) -> Self {
        Self { configure: Box::new(configure), ..self }
    }

    /// Runs `main` on every rank, with this thread as rank 0.
    ///
    /// # Panics
    /// If a rank panics, hangs or returns an error, or an engine has warned and no rank has asked.
    pub fn run(self, main: impl Fn(&Rank) -> Result<(), Error> + Sync) {
        self.run_ranks(None, Rng::new(), main);
    }

    /// As [`run`](Self::run), but one thread at a time and in simulated time. Returns what the simulated
    /// BTLs and devices did, which is the same in each run with this seed on an equal simulation.
    ///
    /// `main` must start no thread, and wait only through its [`Rank`] and its windows.
    pub fn run_seeded(
        self,
        seed: u64,
        main: impl Fn(&Rank) -> Result<(), Error> + Sync,
    ) -> Vec<TraceEvent> {
        let mut rng = Rng::with_seed(seed);
        let scheduler = Scheduler::new(rng.u64(..));
        self.run_ranks(Some(scheduler.clone()), rng, main);
        scheduler.take_trace()
    }

    fn run_ranks(
        self,
        scheduler: Option<Arc<Scheduler>>,
        mut rng: Rng,
        main: impl Fn(&Rank) -> Result<(), Error> + Sync,
    ) {
        let _watchdog = Watchdog::start();
        let world = Arc::new(World {
            ranks: self.ranks,
            threaded: self.threaded,
            scheduler,
            turns: self.in_turns.then(Turns::default),
            // So that every test also meets the ways of a large window.
            small: if rng.bool() { 32 } else { 0 },
            start: Instant::now(),
            deadline: Instant::now() + time_limit(),
            has_failed: AtomicBool::new(false),
            gatherings: Mutex::default(),
            warnings: Mutex::default(),
            kept: Mutex::default(),
        });
        thread::scope(|scope| {
            let mut prepare = || (world.add_thread(), Rng::with_seed(rng.u64(..)));
            let first = prepare();
            for rank in 1..self.ranks {
                let own = prepare();
                let (job, world, main) = (&self, &world, &main);
                let thread = thread::Builder::new().name(format!("rank {rank}"));
                thread.spawn_scoped(scope, move || job.run_rank(world, rank, own, main)).unwrap();
            }
            self.run_rank(&world, 0, first, &main);
        });
        assert!(!world.has_failed.load(SeqCst), "a rank has failed");
        assert_eq!(*world.warnings.lock().unwrap(), [""; 0], "unexpected warnings");
    }

    fn run_rank(
        &self,
        world: &Arc<World>,
        index: usize,
        (scheduled, mut rng): (Option<ScheduledThread>, Rng),
        main: impl Fn(&Rank) -> Result<(), Error>,
    ) {
        let _entered = scheduled.map(ScheduledThread::enter);
        let _turn = world.turns.as_ref().map(Turns::join);
        let device = (self.devices.unbounded_shr(index as u32) & 1 == 1)
            .then(|| SimDevice::new(rng.u64(..)));
        let mut engine = None;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let Equipment { drivers, shared_memory, .. } = self.subject.equip(index);
            let platform = Platform {
                drivers,
                shared_memory: shared_memory.clone(),
                device: device.clone().map(|device| Arc::new(device) as _),
                runtime: world.clone(),
                host: self.subject.host(index),
                id: rng.u64(..),
                secret: rng.u64(..),
            };
            let mut config = Config { stall_after: time_limit(), ..Config::default() };
            (self.configure)(index, &mut config);
            let engine = engine.insert(Engine::new(platform, config)).clone();
            let rank = Rank {
                index,
                engine,
                device: device.clone(),
                shared_memory,
                world: world.clone(),
                received: 0.into(),
            };
            main(&rank).unwrap_or_else(|error| panic!("{error}"));
            rank.barrier();
        }));
        world.has_failed.fetch_or(outcome.is_err(), SeqCst);
        world.scheduler.as_ref().inspect(|scheduler| scheduler.stop());
        engine.inspect(|engine| engine.shutdown());
    }
}

/// One process of a job.
pub struct Rank {
    /// Its rank in the job.
    pub index: usize,
    /// Its engine.
    pub engine: Arc<Engine>,
    /// Its device, if [`Job::devices`] gave it one.
    pub device: Option<SimDevice>,
    pub(crate) shared_memory: Option<Arc<dyn SharedMemory>>,
    world: Arc<World>,
    received: AtomicUsize,
}

impl Rank {
    /// The number of ranks in the job.
    pub fn ranks(&self) -> usize {
        self.world.ranks
    }

    /// The rank `distance` further on in a ring.
    pub fn after(&self, distance: usize) -> usize {
        (self.index + distance) % self.ranks()
    }

    /// All ranks.
    pub fn world(&self) -> Group<'_> {
        self.group(0, self.index, self.ranks())
    }

    /// The group of the `size` ranks that use this `name`, which is not zero. This one is its `rank`.
    pub fn group(&self, name: usize, rank: usize, size: usize) -> Group<'_> {
        Group { process: self, name, rank, size }
    }

    /// Waits for all ranks, by other means than the engine's.
    pub fn barrier(&self) {
        self.world().barrier();
    }

    /// Makes progress, as a rank inside MPI does, until `is_over`.
    pub fn poll_until(&self, mut is_over: impl FnMut() -> bool) {
        self.compute_until(|| {
            self.engine.progress();
            is_over()
        });
    }

    /// Waits outside the engine.
    pub fn compute_until(&self, mut is_over: impl FnMut() -> bool) {
        while !is_over() {
            self.world.progress();
        }
    }

    /// Stays outside the engine for a while.
    pub fn compute_for(&self, duration: Duration) {
        sleep(duration);
    }

    /// Makes progress until `counter` has reached `value`.
    pub fn await_count(&self, counter: &AtomicUsize, value: usize) {
        self.poll_until(|| counter.load(SeqCst) >= value);
    }

    /// The bytes that the collectives of its engine have brought it.
    pub fn received_in_set_up(&self) -> usize {
        self.received.load(SeqCst)
    }

    /// Takes the warnings that the job's engines have given.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.world.warnings.lock().unwrap())
    }

    /// Memory that holds `bytes` and lives as long as the job: on this rank's device, or else on the host.
    pub fn lend(&self, bytes: &[u8], is_on_device: bool) -> Span {
        if is_on_device {
            return self.device.as_ref().expect("the rank has a device").upload(bytes);
        }
        let mut copy = bytes.to_vec();
        let span = Span::new(copy.as_mut_ptr(), copy.len());
        self.keep(copy);
        span
    }

    /// Where a test may touch the bytes of `span`, whichever kind of memory it is.
    pub fn view(&self, span: Span) -> Span {
        self.device.as_ref().map_or(span, |device| device.view(span))
    }

    /// Keeps `value` until every engine has shut down.
    pub(crate) fn keep(&self, value: impl Any + Send) {
        self.world.kept.lock().unwrap().push(Box::new(value));
    }
}

/// Some ranks of a job: a communicator.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub(crate) process: &'a Rank,
    name: usize,
    rank: usize,
    size: usize,
}

impl Group<'_> {
    /// Waits for the group's ranks.
    pub fn barrier(&self) {
        self.gather(&[]);
    }

    pub(crate) fn gather(&self, mine: &[u8]) -> Vec<u8> {
        self.collect(mine, |parts| parts.concat())
    }

    /// What `combine` makes of all ranks' bytes.
    fn collect(&self, mine: &[u8], combine: fn(Vec<Vec<u8>>) -> Vec<u8>) -> Vec<u8> {
        let scaffolding = Scaffolding::enter();
        let mut gatherings = self.process.world.gatherings.lock().unwrap();
        let gathering = gatherings.entry(self.name).or_insert_with(|| Gathering {
            parts: vec![None; self.size],
            missing: self.size,
            whole: Arc::default(),
        });
        let whole = gathering.whole.clone();
        gathering.parts[self.rank] = Some(mine.to_vec());
        gathering.missing -= 1;
        let complete = (gathering.missing == 0).then(|| gatherings.remove(&self.name)).flatten();
        drop(gatherings);
        // All of it is dropped here, or the last reference to `whole` might count as the engine's.
        if let Some(Gathering { parts, whole, .. }) = complete {
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            assert!(
                parts.iter().all(|part| part.len() == mine.len()),
                "unequal parts in a collective"
            );
            whole.get_or_init(|| combine(parts));
        }
        drop(scaffolding);
        self.process.poll_until(|| whole.get().is_some());
        let copy = whole.wait().clone();
        let _scaffolding = Scaffolding::enter();
        drop(whole);
        copy
    }
}

impl Collective for Group<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn label(&self) -> usize {
        self.name
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        self.process.received.fetch_add(mine.len() * self.size, SeqCst);
        Ok(self.gather(mine))
    }

    fn all_reduce_or(&self, bits: &mut [u8]) -> Result<(), Error> {
        // By recursive doubling, each round brings that many.
        let rounds = self.size.next_power_of_two().ilog2() as usize;
        self.process.received.fetch_add(bits.len() * rounds, SeqCst);
        let all = self.collect(bits, |parts| {
            let or = |a: Vec<u8>, b: Vec<u8>| a.iter().zip(b).map(|(a, b)| a | b).collect();
            parts.into_iter().reduce(or).unwrap_or_default()
        });
        bits.copy_from_slice(&all);
        Ok(())
    }

    fn split(&self, members: &[u32]) -> Result<Box<dyn Collective + '_>, Error> {
        self.barrier();
        let name = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.name, members));
        let rank = members.binary_search(&(self.rank as u32)).expect("a rank is in its own part");
        Ok(Box::new(self.process.group(name as usize, rank, members.len())))
    }

    fn is_small(&self) -> bool {
        self.size <= self.process.world.small
    }
}
