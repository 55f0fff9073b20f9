//! `imb-runs compare`: every peer in turn, round after round, so that drift in the machine hits all alike.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::bench::{self, Selection};
use crate::launch::Launcher;
use crate::peers::{Abi, OURS, PEERS, PRELOADED, Peer, STOCK, is_ours};
use crate::results::{Memory, Results};
use crate::schedule::{self, Schedule};
use crate::setup::{self, Locations};
use crate::{imb, imb_binary, machine, plots, programs, report};

/// The goal of these cases is finer than the drift between a few rounds, so they get more.
const OVERHEAD_CASES: [&str; 4] = ["ping-pong", "allreduce", "sendrecv-replace", "idle-windows"];
const OVERHEAD_ROUNDS: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Rounds, of which the best counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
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
    /// The peers to run, each with its number of hosts.
    fn entrants(&self) -> Vec<(usize, &'static Peer)> {
        let wanted = |peer: &Peer| {
            peer.name == OURS
                || self.peers.is_empty()
                || self.peers.iter().any(|name| name == peer.name)
        };
        let placements =
            (1..=2).filter(|&hosts| self.hosts.is_none_or(|only| hosts == usize::from(only)));
        let all = placements.flat_map(|hosts| PEERS.iter().map(move |peer| (hosts, peer)));
        all.filter(|&(hosts, peer)| wanted(peer) && (hosts == 1 || peer.crosses_hosts)).collect()
    }

    fn bench_cases(&self) -> Vec<String> {
        if self.cases.is_empty() { vec!["all".into()] } else { bench::among(&self.cases) }
    }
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

    let entrants = filters.entrants();
    let setup = locations.prepare(entrants.iter().map(|(_, peer)| peer.library))?;
    let cases = filters.bench_cases();
    setup.check_cases(&cases)?;

    let (cores, scratch) = (machine::two_cores()?, setup::fresh_scratch("compare")?);
    let (rounds, patience) = (*rounds, Duration::from_secs(*patience));
    let mut results = Results { facts: machine::describe()?, rows: Vec::new() };
    let launcher = |(hosts, peer)| Launcher {
        setup: &setup,
        peer,
        hosts,
        cores,
        scratch: &scratch,
        exec: None,
    };
    let selection = |cases, hosts| Selection {
        cases,
        memories: Memory::chosen(&filters.memory, hosts),
        skip: Vec::new(),
        budget_ms: *budget,
        patience,
    };
    let mut schedule = Schedule::new(entrants.len(), rounds as usize);
    let mut disturbed = 0;
    while let Some(entrant) = schedule.next() {
        let (hosts, peer) = entrants[entrant];
        eprint!(
            "[{:>2}/{}] {:15} on {hosts} host(s):",
            schedule.taken + 1,
            schedule.planned,
            peer.name
        );
        let launcher = launcher((hosts, peer));
        let was_busy = machine::is_busy();
        let (began, distance) = (Instant::now(), schedule::distance(cores)?);
        // Unasked, the preloaded library runs only IMB.
        let is_spared = filters.cases.is_empty() && PRELOADED.contains(&peer.name);
        if !cases.is_empty() && !is_spared {
            bench::run(&launcher, &selection(cases.clone(), hosts), &mut results)?;
        }
        let binary = if peer.library.abi() == Abi::OpenMpi { &imb_openmpi } else { &imb_mpich };
        if let Some(binary) = binary.as_ref().filter(|_| asked_for_imb || filters.cases.is_empty())
        {
            imb::time(&launcher, binary, patience, &mut results)?;
        }
        let failed = results
            .of(peer.name)
            .filter(|row| row.hosts == hosts && row.status.is_failure())
            .count();
        let failed = if failed > 0 { format!(", {failed} failed") } else { String::new() };
        let distance = distance.max(schedule::distance(cores)?);
        schedule.finish(entrant, distance);
        let was_busy = was_busy || machine::is_busy();
        disturbed += usize::from(was_busy);
        let busy = if was_busy { ", MACHINE BUSY" } else { "" };
        eprintln!(
            "{:5.1} s, cores {distance:.0} ns apart{failed}{busy}",
            began.elapsed().as_secs_f64()
        );
        // What has been measured survives an interruption.
        results.write(&scratch)?;
    }
    if is_full {
        for round in 1..=OVERHEAD_ROUNDS {
            eprintln!(
                "[{round:>2}/{OVERHEAD_ROUNDS}] other messages, beside {OURS} and beside {STOCK}"
            );
            for &(hosts, peer) in
                entrants.iter().filter(|(_, peer)| [OURS, STOCK].contains(&peer.name))
            {
                let cases = OVERHEAD_CASES.map(String::from).into();
                bench::run(&launcher((hosts, peer)), &selection(cases, hosts), &mut results)?;
            }
        }
    }
    let (seconds, (least, most)) = (schedule.start.elapsed().as_secs(), schedule.distances());
    results.note("Run", format!("best of {rounds} rounds, {budget} ms a case, {seconds} s in all"));
    results.note(
        "Cache line between the cores",
        format!("{least:.0} to {most:.0} ns in each peer's nearest turn"),
    );
    results.note("Turns that met other work", format!("{disturbed} of {}", schedule.taken));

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
    if is_full { programs::run(programs::ROUNDS, locations) } else { Ok(()) }
}
