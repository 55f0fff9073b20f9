//! `rsrdma tune`: measures at which sizes RDMA beats messages, and writes that down as parameters.

mod crossover;
mod file;
mod measure;

use std::{ffi::c_int, fmt::Write, path::PathBuf, process::ExitCode, time::Duration};

use self::{
    file::ParameterFile,
    measure::{Series, Windows},
};
use crate::{Outcome, engine::Engine, info, world::World};

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 2 rsrdma tune --output site.conf               within a host
  mpiexec -n 2 -host a,b rsrdma tune --output site.conf     between hosts, into the same file
  mpiexec -n 4 rsrdma exec --settings site.conf ./app       use it, under any launcher";

/// Measures at which sizes RDMA beats messages, and writes an MCA parameter file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The file to write. If it exists, only what an earlier run wrote for the same path is replaced
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// About how long to measure for, over all paths
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (engine, world) = info::start()?;
    let open = || match world.target {
        0 => Err("tune needs two ranks: mpiexec -n 2 rsrdma tune --output FILE".into()),
        _ => ParameterFile::open(&arguments.output),
    };
    // All ranks end together, and only the first says why.
    let file = (world.rank == 0).then(open).transpose();
    let is_open = world.share(0, file.is_ok());
    let mut file = file?;
    if !is_open {
        return Ok(ExitCode::SUCCESS);
    }

    let names = world.gather(&world.host_name());
    let targets = targets(&world, engine, &names);
    let budget = Duration::from_secs(arguments.seconds) / targets.len() as u32;
    for (path, target) in targets {
        let series = measure::compare(&world, engine, (&path, target), budget);
        if let Some(file) = &mut file {
            let (origin, target) = (&names[0], &names[target as usize]);
            let findings = info::Host::survey(engine, origin.clone(), vec![0]).findings;
            let mut basis = format!(
                "rsrdma {}, from {origin:?} to {target:?}, on {}",
                env!("CARGO_PKG_VERSION"),
                findings.mpi.version
            );
            if let ("ofi", Some(libfabric)) = (&*path, findings.libfabric) {
                let providers = findings.providers.join(", ");
                write!(basis, "\nlibfabric {}, offering {providers}", libfabric.version)?;
            }
            file.set(&path, &section(&path, &basis, &series))?;
            eprintln!("rsrdma tune: {path}: written to {}", arguments.output.display());
        }
    }
    if file.is_some() {
        eprintln!(
            "rsrdma tune: to use it: rsrdma exec --settings {} ./app",
            arguments.output.display()
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// The first rank that rank 0 reaches by each path, on private memory. It is collective.
fn targets(world: &World, engine: Engine, names: &[String]) -> Vec<(String, c_int)> {
    let windows = Windows::new(world, false, 1);
    let mut targets = Vec::<(String, c_int)>::new();
    let mut ranks: Vec<_> = (1..=world.target).collect();
    // Libfabric may serve this host too, but is there for the others.
    ranks.sort_by_key(|&rank| names[rank as usize] == names[0]);
    for rank in ranks {
        let path = windows.route(engine, rank).0;
        if targets.iter().all(|(known, _)| *known != path) {
            targets.push((path, rank));
        }
    }
    world.gather(&targets).swap_remove(0)
}

/// The parameters of one path, each below its measurements.
fn section(path: &str, basis: &str, series: &[Series]) -> Vec<String> {
    let mut lines: Vec<_> = basis.lines().map(|line| format!("# {line}")).collect();
    lines.push(match series {
        [] => "# This path has no RDMA here, so there is nothing to choose.".into(),
        _ => {
            "# Median microseconds for one operation and its flush, at a target that waits in MPI."
                .into()
        }
    });
    for Series { kind, samples } in series {
        lines.extend(["#".into(), format!("# {:>10} {:>12} {:>12}", "bytes", "message", "rdma")]);
        lines.extend(samples.iter().map(|sample| {
            format!("# {:>10} {:>12.2} {:>12.2}", sample.size, sample.message, sample.rdma)
        }));
        let sizes = crossover::rdma_sizes(samples);
        lines.push(format!("osc_rsrdma_{path}_rdma_{} = {sizes}", kind.name()));
    }
    lines
}
