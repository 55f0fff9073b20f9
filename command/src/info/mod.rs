//! `rsrdma info`: what each host has, and whether the paths between the hosts work.

mod host;
mod paths;
mod second_job;
mod text;

use std::{
    env,
    error::Error,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use rsrdma_launch::Route;
use serde::Serialize;

pub use self::host::Host;
use self::paths::Trial;
use crate::{Outcome, engine::Engine, mpi::Mpi, world::World};

const EXAMPLES: &str = "\
Examples:
  rsrdma info                                this host, with the MPI of the mpiexec on PATH
  mpiexec -n 4 -host a:2,b:2 rsrdma info     each host, and a transfer between each pair
  mpiexec -n 2 -host a,b rsrdma exec --set ofi_provider_include=verbs rsrdma info --json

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

/// Starts MPI with the engine, for a command that tries the paths between ranks.
///
/// Unless the environment is that of `rsrdma exec` already, the command starts anew in that one.
pub fn start() -> Result<(Engine, World), Box<dyn Error>> {
    let mpi = Mpi::load()?;
    let mut variables = Route::of(&mpi.library).environment()?;
    // A path that is blocked should fail its trial, and not hang.
    let stalls = [
        ("OMPI_MCA_osc_rsrdma_stall_is_error", "true"),
        ("OMPI_MCA_osc_rsrdma_stall_seconds", "20"),
    ];
    variables.extend(stalls.map(|(name, value)| (name, env::var_os(name).unwrap_or(value.into()))));
    if variables.iter().any(|(name, value)| env::var_os(name).as_ref() != Some(value)) {
        let mut again = Command::new(env::current_exe()?);
        return Err(again.args(env::args_os().skip(1)).envs(variables).exec().into());
    }
    let world = World::start(mpi, false);
    Ok((Engine::loaded().ok_or("the MPI library has not loaded rsrdma")?, world))
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (engine, world) = start()?;

    // The first rank of each host speaks for it.
    let name = world.host_name();
    let names = world.gather(&name);
    let ranks: Vec<_> = (0..=world.target).filter(|&rank| names[rank as usize] == name).collect();
    let mut mine = (ranks[0] == world.rank).then(|| Host::survey(engine, name, ranks));
    let at_home = mine.as_mut().filter(|host| host.ranks.len() == 1).and_then(try_with_two_ranks);
    let hosts: Vec<_> = world.gather(&mine).into_iter().flatten().collect();

    let mut trials = paths::try_all(&world, engine, &hosts);
    if let Some(at_home) = at_home {
        trials.retain(|trial| trial.from != trial.to || trial.error.is_some());
        trials.splice(..0, at_home);
    }
    let paths = world.gather(&trials).concat();
    let ok = paths.iter().all(|trial| trial.error.is_none())
        && hosts.iter().all(|host| host.bad_settings.is_empty());
    let report = Report { version: env!("CARGO_PKG_VERSION"), hosts, paths, ok };
    if world.rank != 0 {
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
