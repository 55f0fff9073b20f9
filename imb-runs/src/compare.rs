//! `imb-runs compare`: the peers take turns at each case, round after round, so that drift in the machine hits all alike.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::bench::{self, Bench, Timing};
use crate::launch::Launcher;
use crate::peers::{Abi, OURS, PEERS, PRELOADED, Peer, STOCK, is_ours};
use crate::results::{Memory, Results};
use crate::setup::{self, Locations};
use crate::{imb, imb_binary, machine, plots, programs, report};

/// IMB's peers take turns only job by job, which is slow.
const MOST_IMB_ROUNDS: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// Rounds. An interval takes five
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Time to spend on each case in each round, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    budget: u64,
    /// Count a case as hung after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    patience: u64,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    locations: Locations,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filters (with any of them, the published results stay as they are)")]
struct Filters {
    /// Peers to run beside rsrdma
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(PEERS.iter().map(|peer| peer.name)))]
    peers: Vec<String>,
    /// Cases or groups as `rsrdma bench --cases` takes them, or `imb`
    #[arg(long, value_delimiter = ',')]
    cases: Vec<String>,
    /// Kinds of window memory [default: all on one host, alloc-mem on two]
    #[arg(long, value_delimiter = ',')]
    memory: Vec<Memory>,
    /// Only on this many hosts
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=2))]
    hosts: Option<u8>,
}

impl Filters {
    /// The peers to run on so many hosts.
    fn entrants(&self, hosts: usize) -> impl Iterator<Item = &'static Peer> {
        let wanted = |peer: &&Peer| {
            peer.name == OURS
                || self.peers.is_empty()
                || self.peers.iter().any(|name| name == peer.name)
        };
        PEERS.iter().filter(wanted).filter(move |peer| hosts == 1 || peer.crosses_hosts)
    }
}

/// The numbers of hosts to run on.
pub fn placements(only: Option<u8>) -> impl Iterator<Item = usize> + Clone {
    (1..=2).filter(move |&hosts| only.is_none_or(|only| hosts == usize::from(only)))
}

pub fn run(Arguments { rounds, budget, patience, filters, locations }: &Arguments) -> Result<()> {
    let imb_openmpi = locations.imb_for_timing(Abi::OpenMpi, &filters.cases)?;
    let imb_mpich = locations.imb_for_timing(Abi::Mpich, &filters.cases)?;
    let asked_for_imb = imb_binary::is_among(&filters.cases);
    let is_full = *filters == Filters::default() && imb_openmpi.is_some() && imb_mpich.is_some();
    if *filters == Filters::default() && !is_full {
        eprintln!(
            "Without IMB-RMA in both --imb-openmpi and --imb-mpich, this run will not be published."
        );
    }

    let setup = locations.prepare(filters.entrants(1).map(|peer| peer.library))?;
    let (cores, scratch) = (machine::two_cores()?, setup::fresh_scratch("compare")?);
    let timing = Timing { budget_ms: *budget, patience: Duration::from_secs(*patience) };
    let cases = if filters.cases.is_empty() { vec!["all".into()] } else { filters.cases.clone() };
    let group = |name| bench::select(&setup, &[name], &[]);
    let (limits, overhead) = (group("limits")?, group("overhead")?);
    let takes_part = |peer: &Peer, subject: &bench::Subject| match peer.name {
        STOCK => true,
        // Unasked, the preloaded library runs only IMB.
        name if filters.cases.is_empty() && PRELOADED.contains(&name) => false,
        // The machine's limits are the same for all, and only stock Open MPI is the measure of our overhead.
        _ if limits.iter().any(|limit| limit.case == subject.case) => false,
        name => {
            is_ours(name)
                || subject.case == "first-window"
                || overhead.iter().all(|other| other.case != subject.case)
        }
    };

    let mut results = Results { facts: machine::describe()?, rows: Vec::new() };
    let (began, mut checks, mut disturbed) = (Instant::now(), 0, 0);
    for round in 0..*rounds as usize {
        for hosts in placements(filters.hosts) {
            let launcher = |peer| Launcher {
                setup: &setup,
                peer,
                hosts,
                cores,
                scratch: &scratch,
                exec: None,
            };
            let mut launchers: Vec<_> = filters.entrants(hosts).map(launcher).collect();
            if round % 2 == 1 {
                launchers.reverse();
            }
            // IMB goes first, so that a build that does not run shows at once.
            let runs_imb = round < MOST_IMB_ROUNDS && (asked_for_imb || filters.cases.is_empty());
            for launcher in launchers.iter().filter(|_| runs_imb) {
                let is_open_mpi = launcher.peer.library.abi() == Abi::OpenMpi;
                if let Some(binary) = if is_open_mpi { &imb_openmpi } else { &imb_mpich } {
                    imb::time(launcher, binary, timing.patience, round, &mut results)?;
                }
            }
            let mut benches: Vec<_> =
                launchers.iter().map(|&one| Bench::new(one, timing)).collect();
            for subject in bench::select(&setup, &cases, &Memory::chosen(&filters.memory, hosts))? {
                (checks, disturbed) = (checks + 1, disturbed + usize::from(machine::is_busy()));
                for bench in &mut benches {
                    if takes_part(bench.launcher.peer, &subject)
                        && results.contends(&bench.row(&subject), round)
                    {
                        bench.measure(&subject, &mut results)?;
                    }
                }
            }
            benches.into_iter().try_for_each(Bench::finish)?;
            let (number, seconds) = (round + 1, began.elapsed().as_secs());
            eprintln!(
                "[{number}/{rounds}] {hosts} host(s), {seconds} s; {disturbed} turns met other work"
            );
            // What has been measured survives an interruption.
            results.write(&scratch)?;
        }
    }
    let seconds = began.elapsed().as_secs();
    results.note("Run", format!("{rounds} rounds, {budget} ms a case, {seconds} s in all"));
    results.note("Turns that met other work", format!("{disturbed} of {checks}"));

    println!("{}", report::summary(&results));
    let directory = if is_full { setup::results_directory() } else { scratch.clone() };
    results.write(&directory)?;
    if is_full {
        report::publish(&results)?
    } else {
        plots::draw_all(&results, &directory)?
    }
    eprintln!("Figures and plots: {}\nLogs: {}", directory.display(), scratch.display());
    let mut ours = results.rows.iter().filter(|row| is_ours(&row.peer));
    ensure!(ours.all(|row| !row.status.is_failure()), "rsrdma failed some cases");
    if is_full { programs::run(programs::ROUNDS, "", locations) } else { Ok(()) }
}
