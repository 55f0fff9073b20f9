//! `rsrdma info`: what each host has, and whether the paths between the hosts work.

mod host;
mod paths;
mod second_job;
mod text;

use std::{
    env,
    error::Error,
    io::{self, Write},
    process::ExitCode,
};

use mpi::{
    datatype::PartitionMut,
    traits::{Communicator, CommunicatorCollectives},
};
use rsrdma::Universe;
use serde::{Serialize, de::DeserializeOwned};

pub use self::host::Component;
use self::{host::Host, paths::Trial};
use crate::{Outcome, launcher};

const EXAMPLES: &str = "\
Examples:
  rsrdma info                                     this host
  mpirun --host a:2,b:2 rsrdma info               each host, and a transfer between each pair
  mpirun --host a,b --mca osc_rsrdma_ofi_provider_include verbs rsrdma info --json

The exit status is 1 if a setting is bad or a transfer fails.";

/// Shows what rsrdma finds on each host, and checks each path with a real transfer
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    hosts: Vec<Host>,
    paths: Vec<Trial>,
    ok: bool,
}

/// Starts MPI with the component, for a command that tries the paths between ranks.
pub fn start() -> Result<(Component, Universe), Box<dyn Error>> {
    if !launcher::has_open_mpi() {
        let library = launcher::loaded_library();
        return Err(format!(
            "{} is not Open MPI, the only MPI that can load rsrdma",
            library.display()
        )
        .into());
    }
    // Unlike the crate, this command is of no use on another component.
    rsrdma::component::environment()?;
    // A path that is blocked should fail its trial, and not hang.
    let unset: Vec<_> = [("stall_is_error", "true"), ("stall_seconds", "20")]
        .into_iter()
        .map(|(name, value)| (format!("OMPI_MCA_osc_rsrdma_{name}"), value))
        .filter(|(variable, _)| env::var_os(variable).is_none())
        .collect();
    if !unset.is_empty() {
        return Err(launcher::restart_with(unset).into());
    }
    // An Open MPI that the component declines would end the process in `MPI_Init`.
    let component = Component::load()?;
    Ok((component, rsrdma::initialize()?))
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (component, mpi) = start()?;
    let world = mpi.world();

    // The first rank of each host speaks for it.
    let name = mpi::environment::processor_name()?;
    let names = all_gather(&world, &name);
    let ranks: Vec<_> = (0..world.size()).filter(|&rank| names[rank as usize] == name).collect();
    let mut mine = (ranks[0] == world.rank()).then(|| component.survey(name, ranks));
    let at_home = mine.as_mut().filter(|host| host.ranks.len() == 1).and_then(try_with_two_ranks);
    let hosts: Vec<_> = all_gather(&world, &mine).into_iter().flatten().collect();

    let mut trials = paths::try_all(&mpi, &component, &hosts);
    if let Some(at_home) = at_home {
        trials.retain(|trial| trial.from != trial.to || trial.error.is_some());
        trials.splice(..0, at_home);
    }
    let paths = all_gather(&world, &trials).concat();
    let ok = paths.iter().all(|trial| trial.error.is_none())
        && hosts.iter().all(|host| host.bad_settings.is_empty());
    let report = Report { version: env!("CARGO_PKG_VERSION"), hosts, paths, ok };
    if world.rank() != 0 {
        // Another rank's failure would make the launcher end the first before it has printed.
        return Ok(ExitCode::SUCCESS);
    }
    match arguments.json {
        true => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?,
        false => write!(io::stdout(), "{report}")?,
    }
    Ok(if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A rank reaches itself by loads and stores, so alone it cannot try the paths within its host.
fn try_with_two_ranks(host: &mut Host) -> Option<Vec<Trial>> {
    let here = |trial| Trial { from: host.name.clone(), to: host.name.clone(), ..trial };
    match second_job::try_paths() {
        Ok(trials) => Some(trials.into_iter().map(here).collect()),
        Err(why) => {
            host.findings.advice.push(format!(
                "The path sm was not tried: {why}. Start two ranks on this host to try it."
            ));
            None
        }
    }
}

/// Every rank's value, in the order of the ranks.
pub fn all_gather<T: Serialize + DeserializeOwned>(world: &impl Communicator, mine: &T) -> Vec<T> {
    let mine = serde_json::to_vec(mine).expect("plain data serialises");
    let mut lengths = vec![0; world.size() as usize];
    world.all_gather_into(&i32::try_from(mine.len()).expect("a report is short"), &mut lengths[..]);
    let starts: Vec<_> =
        lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
    let mut all = vec![0u8; lengths.iter().sum::<i32>() as usize];
    world.all_gather_varcount_into(
        &mine[..],
        &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]),
    );
    let parse = |(start, length): (i32, i32)| {
        serde_json::from_slice(&all[start as usize..][..length as usize])
            .expect("every rank sent this type")
    };
    starts.into_iter().zip(lengths).map(parse).collect()
}
