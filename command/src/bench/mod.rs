//! `rsrdma bench`: times one-sided communication through plain MPI calls, on any MPI, and checks every result.

mod array;
mod cases;
mod catalog;
mod datatype;
mod driver;
mod memory;
mod record;
mod table;
mod timer;
mod watchdog;
mod window;

use std::cell::OnceCell;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, process};

use cases::Trial;
use catalog::{Group, Selector};
use driver::Driver;
use memory::Memory;
use record::{Event, Failure, Record};
use table::Table;

use crate::mpi::Mpi;
use crate::world::World;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 2 rsrdma bench                          the MPI's own one-sided code
  mpiexec -n 2 rsrdma exec rsrdma bench              rsrdma's
  mpiexec -n 2 rsrdma bench --cases put:64k,sweep --memory malloc
  mpiexec -n 2 rsrdma bench --json > stock.json
  mpiexec -n 2 rsrdma exec rsrdma bench --baseline stock.json";

/// Times one-sided operations from the first rank to the last, and checks their results
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Cases or groups to run, each as [MEMORY/]NAME[:SIZE]
    #[arg(long, value_delimiter = ',', default_value = "core")]
    cases: Vec<Selector>,
    /// Cases or groups to leave out, written as for --cases
    #[arg(long, value_delimiter = ',', value_name = "CASES")]
    skip: Vec<Selector>,
    /// Kinds of window memory
    #[arg(long, value_delimiter = ',', default_value = "allocate,alloc-mem,malloc,dynamic")]
    memory: Vec<Memory>,
    /// Time to spend on each case, in milliseconds
    #[arg(long, default_value_t = 20, value_name = "MS", value_parser = clap::value_parser!(u32).range(1..))]
    budget: u32,
    /// End the job when a case overruns its budget by this many seconds
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: u32,
    /// Ask for MPI_THREAD_MULTIPLE, as a run of only the `threads` cases does anyway
    #[arg(long)]
    thread_multiple: bool,
    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
    /// Show each time beside that of an earlier run's --json output
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    baseline: Option<String>,
    /// List the groups and cases, or with --json the selected runs, and run none
    #[arg(long)]
    list: bool,
    /// Run what the program at this Unix socket asks for, and sleep in between
    #[arg(long, value_name = "SOCKET", conflicts_with_all = ["cases", "skip", "json", "baseline"])]
    driver: Option<PathBuf>,
}

/// Runs the selected cases on this rank. Fails if any result was wrong.
pub fn run(args: &Arguments) -> crate::Outcome {
    let selected = catalog::select(&args.cases, &args.skip, &args.memory);
    if args.list {
        let (out, mut subjects) = (&mut io::stdout(), selected.into_iter().map(|run| run.1));
        match args.json {
            true => subjects.try_for_each(|subject| Event::Start(subject).write(out))?,
            false => table::list(out)?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let baseline = args.baseline.as_deref().map(read_baseline).transpose()?;
    let mut table = Table::new(&args.memory, baseline.unwrap_or_default());
    let driver = args.driver.as_deref().map(Driver::connect).transpose()?;
    let mut requests = driver.iter().flat_map(Driver::requests);
    // The first request comes before MPI starts, since it may time that, or need threads.
    let first_runs = if driver.is_some() { Vec::from_iter(requests.next()) } else { selected };
    // The thread level changes every time, so a run that has other cases too must ask for it.
    let only_threads = first_runs.iter().all(|(case, _)| case.group == Group::Threads);
    let world = World::start(Mpi::load()?, args.thread_multiple || only_threads);
    if world.is_origin() && world.is_target() {
        return Err("bench needs at least two ranks: start it with `mpiexec -n 2`".into());
    }
    if args.memory.contains(&Memory::Cuda) {
        crate::gpu::Gpu::open(world.rank)?;
    }
    if cfg!(debug_assertions) && world.is_origin() {
        eprintln!("rsrdma bench: this is a debug build, so its times mean little");
    }
    if let Some(driver) = driver.as_ref().filter(|_| !world.is_origin()) {
        driver.only_listen()?;
    }
    let mut emit = |event: Event| {
        let written = match &driver {
            _ if !world.is_origin() => Ok(()),
            Some(driver) => driver.tell(&event),
            None if args.json => event.write(&mut io::stdout()),
            None => table.show(&event, &mut io::stdout()),
        };
        // Returning would finalise MPI, and so wait for ranks that are in the next case.
        written.unwrap_or_else(|_| process::exit(1));
    };

    emit(Event::Job {
        library: world.library(),
        ranks: world.target + 1,
        one_host: world.is_one_host(),
    });
    let budget = Duration::from_millis(args.budget.into());
    let mut all_right = true;
    for (case, subject) in first_runs.into_iter().chain(requests) {
        emit(Event::Start(subject.clone()));
        // No rank may crash in this case before its start has been told.
        world.barrier();
        watchdog::arm(2 * budget + Duration::from_secs(args.time_limit.into()));
        let trial = Trial {
            world: &world,
            memory: subject.memory.unwrap_or(Memory::Allocate),
            bytes: subject.bytes,
            budget,
            served_by: OnceCell::new(),
        };
        let outcome = (case.run)(&trial);
        all_right &= !matches!(outcome, Err(Failure::Wrong(_)));
        let (value, served_by) = (outcome.as_ref().ok().copied(), trial.served_by.into_inner());
        emit(Event::Result(Record { subject, served_by, value, failure: outcome.err() }));
        watchdog::disarm();
    }
    watchdog::arm(Duration::from_secs(args.time_limit.into()));
    emit(Event::End);
    Ok(if all_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn read_baseline(path: &str) -> Result<Vec<Record>, String> {
    let text = fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
    // MPI libraries write notices of their own to standard output.
    let records = text.lines().filter_map(|line| match serde_json::from_str(line) {
        Ok(Event::Result(record)) => Some(record),
        _ => None,
    });
    let records: Vec<_> = records.collect();
    if records.is_empty() {
        return Err(format!("{path} holds no results of `rsrdma bench --json`"));
    }
    Ok(records)
}
