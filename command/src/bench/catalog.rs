//! The table of cases, and choosing from it.

use std::str::FromStr;
use std::thread;

use clap::ValueEnum;

use super::cases::threads::Windows;
use super::cases::updates::{
    DOUBLE_SUM, FLOAT_REPLACE, FLOAT_SUM, INT16_MAX, INT32_SUM, UINT64_XOR,
};
use super::cases::{
    Outcome, Trial, bystanders, fetches, lifetimes, limits, patterns, progress, threads, updates,
};
use super::memory::Memory;
use super::record::Subject;
use super::timer;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A set of cases that `--cases` can name.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Group {
    /// The common operations and each kind of epoch
    Core,
    /// Put, get and accumulate from 4 B to 4 MiB
    Sweep,
    /// The calls that Global Arrays programs make most
    Apps,
    /// Other types, operations and strides
    Variety,
    /// What applications do, with both ranks at work on 64-bit integers
    Patterns,
    /// How long small operations wait when a rank is busy
    Progress,
    /// Two threads at once, while the target sleeps; per operation of one thread
    Threads,
    /// What an open window costs messages and computing
    Overhead,
    /// The machine without MPI
    Limits,
    /// Everything
    All,
}

/// Something to measure.
pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    pub group: Group,
    /// The sizes that the case runs at unless one is given. `[0]` if it takes none.
    pub sizes: &'static [usize],
    pub run: fn(&Trial) -> Outcome,
}

const fn case(
    group: Group,
    name: &'static str,
    sizes: &'static [usize],
    about: &'static str,
    run: fn(&Trial) -> Outcome,
) -> Case {
    Case { name, about, group, sizes, run }
}

const SWEPT: [&str; 3] = ["accumulate", "put", "get"];
const SWEEP: [usize; 11] =
    [4, 16, 64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

/// Every case, in the order of a run. Unless it says otherwise, a case is the call on floats and a
/// flush, under `lock_all`.
#[rustfmt::skip]
pub const CASES: &[Case] = {
    use Group::{Apps, Core, Limits, Overhead, Patterns, Progress, Threads, Variety};
    &[
        // No case may run before this one.
        case(Overhead, "first-window", &[0], "from the start of MPI_Init to the end of a first window", lifetimes::first_window),

        case(Core, "accumulate", &[4, 4 * KIB, 64 * KIB, 4 * MIB], "MPI_Accumulate with MPI_SUM", |t| FLOAT_SUM.accumulate(t)),
        case(Core, "burst", &[KIB], "one accumulate for each element, then one flush; per accumulate", |t| updates::burst(t, |_| ())),
        case(Core, "accumulate-strided", &[64 * KIB], "blocks of 256 B, 512 B apart", |t| FLOAT_SUM.accumulate_strided(t, 64, 128)),
        case(Core, "fetch-add", &[0], "MPI_Fetch_and_op on 64 bits", fetches::fetch_add),
        case(Core, "compare-and-swap", &[0], "MPI_Compare_and_swap on 64 bits", fetches::compare_and_swap),
        case(Core, "put", &[8, 4 * MIB], "MPI_Put", updates::put),
        case(Core, "put-strided", &[16 * KIB], "every second float", |t| updates::put_strided(t, 1, 2)),
        case(Core, "get", &[8, 4 * MIB], "MPI_Get", fetches::get),
        case(Core, "lock", &[4], "exclusive lock, accumulate, unlock", updates::lock),
        case(Core, "fence", &[4], "accumulate, fence", updates::fence),
        case(Core, "pscw", &[4], "post and start, accumulate, complete and wait", updates::pscw),
        case(Core, "passive", &[4], "accumulate while the target has 55 ms left to compute", updates::passive),
        case(Core, "create", &[4 * MIB], "create and free a window, memory included", lifetimes::create),

        case(Apps, "flush", &[0], "MPI_Win_flush with nothing pending", |t| updates::empty(t, |w| w.flush())),
        case(Apps, "flush-all", &[0], "MPI_Win_flush_all with nothing pending", |t| updates::empty(t, |w| w.flush_all())),
        case(Apps, "flush-local-all", &[0], "MPI_Win_flush_local_all with nothing pending", |t| updates::empty(t, |w| w.flush_local_all())),
        case(Apps, "atomic-read", &[104], "MPI_Get_accumulate with MPI_NO_OP", fetches::atomic_read),
        case(Apps, "double-sum", &[104, 40_000], "accumulate doubles", |t| DOUBLE_SUM.accumulate(t)),

        case(Variety, "int32-sum", &[3000], "accumulate 32-bit integers", |t| INT32_SUM.accumulate(t)),
        case(Variety, "int16-max", &[10_000], "MPI_MAX on 16-bit integers", |t| INT16_MAX.accumulate(t)),
        case(Variety, "uint64-xor", &[24_000], "MPI_BXOR on 64-bit integers", |t| UINT64_XOR.accumulate(t)),
        case(Variety, "replace", &[1000], "MPI_REPLACE", |t| FLOAT_REPLACE.accumulate(t)),
        case(Variety, "double-sum-strided", &[7200], "accumulate 3 doubles of every 7", |t| DOUBLE_SUM.accumulate_strided(t, 3, 7)),
        case(Variety, "put-rows", &[50_000], "put 250 floats of every 1,000", |t| updates::put_strided(t, 250, 1000)),
        case(Variety, "get-strided", &[6000], "get 5 floats of every 11", |t| fetches::get_strided(t, 5, 11)),

        case(Patterns, "random-accumulate", &[MIB, 64 * MIB], "1,000 to random words of both ranks' tables, then flush_all; per accumulate", |t| patterns::random_accumulate(t, |_, _| ())),
        case(Patterns, "random-flush-local", &[MIB], "the same with flush_local after each", |t| patterns::random_accumulate(t, |a, rank| a.flush_local(rank))),
        case(Patterns, "random-get", &[64 * MIB], "1,000 from random words, then flush_all; per get", patterns::random_get),
        case(Patterns, "random-rget", &[MIB], "the same by MPI_Rget and MPI_Waitall", patterns::random_rget),
        case(Patterns, "indexed-get", &[8000], "make an indexed type of single words, get, free it, flush", patterns::indexed_get),
        case(Patterns, "indexed-accumulate", &[8000], "the same with accumulate", patterns::indexed_accumulate),
        case(Patterns, "subarray-get", &[512], "make two subarray types, get, free them, flush", patterns::subarray_get),
        case(Patterns, "get-stream", &[3 * KIB, 50 * KIB], "48 gets by the origin alone, then a flush; per get", |t| patterns::get_stream(t, 48)),
        case(Patterns, "large-get", &[12 * MIB], "one get by the origin alone", |t| patterns::get_stream(t, 1)),
        case(Patterns, "short-window", &[4 * KIB], "make a window, fence, put, fence, free it", lifetimes::short_window),
        case(Patterns, "window-cycle", &[100 * MIB], "make a window, fill it, free it", patterns::window_cycle),
        case(Patterns, "alloc-churn", &[4 * MIB], "replace and fill one of 24 MPI_Alloc_mem blocks of up to this size", patterns::alloc_churn),

        case(Progress, "burst-flush-local", &[KIB], "burst, with flush_local after each accumulate", |t| updates::burst(t, |w| w.flush_local())),
        case(Progress, "put-arrival", &[0], "from MPI_Rput until the target sees it, while the origin computes for 20 ms after MPI_Wait", progress::put_arrival),
        case(Progress, "burst-arrival", &[2 * KIB], "the same for the last of a burst of 8 B puts, with flush_local after each", progress::burst_arrival),
        case(Progress, "fetch-add-beside-put", &[64 * MIB], "mean time of the target's fetch-adds while the origin repeats a put", progress::fetch_add_beside_puts),
        case(Progress, "fetch-add-beside-get", &[64 * MIB], "the same while it repeats a get", progress::fetch_add_beside_gets),
        case(Progress, "fetch-add-beside-accumulate", &[64 * MIB], "the same while it repeats an accumulate", progress::fetch_add_beside_accumulates),
        case(Progress, "get-from-computing", &[8], "mean time of a get every 100 us from a target that computes for 20 ms", progress::get_from_computing),
        case(Progress, "turns", &[0], "get, put, and signal the other rank, which polls between naps; per turn", progress::turns),

        case(Threads, "threads-put", &[0], "8 B puts on one window, with a flush after 256", |t| threads::put(t, Windows::One)),
        case(Threads, "threads-accumulate", &[0], "the same with accumulates", |t| threads::accumulate(t, Windows::One)),
        case(Threads, "threads-put-apart", &[0], "puts on a window for each thread", |t| threads::put(t, Windows::Each)),
        case(Threads, "threads-accumulate-apart", &[0], "accumulates on a window for each thread", |t| threads::accumulate(t, Windows::Each)),

        case(Overhead, "ping-pong", &[0], "8 B there and back by send and receive", bystanders::ping_pong),
        case(Overhead, "allreduce", &[0], "MPI_Allreduce of 8 B", bystanders::allreduce),
        case(Overhead, "sendrecv-replace", &[8, 64 * KIB], "MPI_Sendrecv_replace", bystanders::sendrecv_replace),
        case(Overhead, "helper-computing", &[0], "percent of a core that other threads take from a computing process", |t| bystanders::other_threads_share(t, timer::compute)),
        case(Overhead, "helper-idle", &[0], "percent of a core that other threads use in a sleeping process", |t| bystanders::other_threads_share(t, thread::sleep)),
        case(Overhead, "idle-windows", &[0], "ping-pong with 2,000 more windows open", bystanders::ping_pong_among_idle_windows),

        case(Limits, "locked-add", &[0], "an atomic add to a cached line", limits::locked_add),
        case(Limits, "cache-line", &[0], "a cache line there and back between the cores", limits::cache_line),
        case(Limits, "memcpy", &[4 * KIB, 16 * KIB, 64 * KIB, 4 * MIB], "a copy within one process", limits::memcpy),
        case(Limits, "cma", &[8, 4 * MIB], "process_vm_readv from the target", limits::cma),
        case(Limits, "tcp", &[8, 4 * KIB, 16 * KIB, 64 * KIB, 4 * MIB], "the bytes one way over TCP, and one back", limits::tcp),
    ]
};

/// One word of `--cases` or `--skip`: `[MEMORY/]NAME[:SIZE]`, where the name is a case's or a group's.
#[derive(Clone, Debug)]
pub struct Selector {
    memory: Option<Memory>,
    name: String,
    bytes: Option<usize>,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let (memory, rest) =
            word.split_once('/').map_or((None, word), |(memory, rest)| (Some(memory), rest));
        let (name, size) =
            rest.split_once(':').map_or((rest, None), |(name, size)| (name, Some(size)));
        if Group::from_str(name, false).is_err() && CASES.iter().all(|case| case.name != name) {
            return Err(format!("no case or group is called `{name}`; --list names them"));
        }
        Ok(Self {
            memory: memory.map(|memory| Memory::from_str(memory, false)).transpose()?,
            name: name.into(),
            bytes: size.map(parse_size).transpose()?,
        })
    }
}

fn parse_size(size: &str) -> Result<usize, String> {
    let scaled = |suffixes: [char; 2], unit| Some((size.strip_suffix(suffixes)?, unit));
    let (digits, unit) = scaled(['k', 'K'], KIB).or(scaled(['m', 'M'], MIB)).unwrap_or((size, 1));
    let bytes = digits.parse().ok().and_then(|number: usize| number.checked_mul(unit));
    bytes
        .filter(|bytes| (1..=1024 * MIB).contains(bytes))
        .ok_or(format!("`{size}` is not a size from 1 to 1024M"))
}

impl Selector {
    /// The sizes at which this selects `case` on `memory`.
    fn sizes(&self, case: &Case, memory: Option<Memory>) -> Vec<usize> {
        let sweep = if SWEPT.contains(&case.name) { &SWEEP[..] } else { &[] };
        let usual = match Group::from_str(&self.name, false) {
            _ if self.memory.is_some() && self.memory != memory => Vec::new(),
            Ok(Group::All) => [case.sizes, sweep].concat(),
            Ok(Group::Sweep) => sweep.to_vec(),
            Ok(group) if group == case.group => case.sizes.to_vec(),
            Err(_) if self.name == case.name => case.sizes.to_vec(),
            _ => Vec::new(),
        };
        match self.bytes {
            Some(bytes) if usual.iter().any(|&size| size > 0) => vec![bytes],
            _ => usual,
        }
    }
}

/// The runs that `wanted` selects and `skipped` does not, by case, then size, then memory.
pub fn select(
    wanted: &[Selector],
    skipped: &[Selector],
    memories: &[Memory],
) -> Vec<(&'static Case, Subject)> {
    let mut runs = Vec::new();
    for case in CASES {
        let memories = match case.group {
            Group::Overhead | Group::Limits => vec![None],
            // These compute on the window's memory.
            Group::Patterns | Group::Progress | Group::Threads => memories
                .iter()
                .copied()
                .filter(|&memory| memory != Memory::Cuda)
                .map(Some)
                .collect(),
            _ => memories.iter().copied().map(Some).collect(),
        };
        let mut subjects = Vec::new();
        for memory in memories {
            let sizes = |selectors: &[Selector]| {
                selectors.iter().flat_map(|one| one.sizes(case, memory)).collect()
            };
            let (wanted, skipped): (Vec<_>, Vec<_>) = (sizes(wanted), sizes(skipped));
            let kept = wanted.into_iter().filter(|bytes| !skipped.contains(bytes));
            subjects.extend(kept.map(|bytes| Subject { case: case.name.into(), bytes, memory }));
        }
        subjects.sort_by_key(|subject| subject.bytes);
        subjects.dedup();
        runs.extend(subjects.into_iter().map(|subject| (case, subject)));
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(wanted: &str, skipped: &str) -> Vec<String> {
        let parse = |words: &str| {
            words.split_whitespace().map(|word| word.parse().unwrap()).collect::<Vec<_>>()
        };
        let describe = |(_, Subject { case, bytes, memory })| match memory {
            Some(memory) => format!("{memory}/{case}:{bytes}"),
            None => format!("{case}:{bytes}"),
        };
        select(&parse(wanted), &parse(skipped), &[Memory::Allocate, Memory::Malloc])
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn selectors_add_up_and_skips_take_away() {
        assert_eq!(
            selected("put:3k allocate/put:3k", ""),
            ["allocate/put:3072", "malloc/put:3072"]
        );
        assert_eq!(
            selected("get allreduce", "malloc/all allocate/get:4M"),
            ["allocate/get:8", "allreduce:0"]
        );
        assert_eq!(selected("malloc/sweep", "").len(), 33);
        assert_eq!(
            selected("all", "core sweep apps variety patterns progress threads overhead limits"),
            [""; 0]
        );
    }

    #[test]
    fn bad_selectors_are_refused() {
        for word in ["", "putt", "put:", "put:0", "put:4G", "put:99999999999999999M", "heap/put"] {
            assert!(word.parse::<Selector>().is_err(), "{word}");
        }
    }
}
