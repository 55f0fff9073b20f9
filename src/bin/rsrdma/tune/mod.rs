//! `rsrdma tune`: measures at which sizes RDMA beats messages, and writes that down as parameters.

mod crossover;
mod file;
mod measure;

use std::{fmt::Write, path::PathBuf, process::ExitCode, time::Duration};

use mpi::traits::{Communicator, Root};
use rsrdma::{Rank, Universe};

use self::{
    file::ParameterFile,
    measure::{Series, Windows},
};
use crate::{Outcome, info};

const EXAMPLES: &str = "\
Examples:
  mpirun -n 2 rsrdma tune --output site.conf                 within a host
  mpirun --host a,b rsrdma tune --output site.conf           between hosts, into the same file
  mpirun --mca mca_base_envar_file_prefix $PWD/site.conf rsrdma exec ./app";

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
    let (component, mpi) = info::start()?;
    let world = mpi.world();
    let open = || match world.size() {
        1 => Err("tune needs two ranks: mpirun -n 2 rsrdma tune --output FILE".into()),
        _ => ParameterFile::open(&arguments.output),
    };
    // All ranks end together, and only the first says why.
    let file = (world.rank() == 0).then(open).transpose();
    let mut is_open = file.is_ok();
    world.process_at_rank(0).broadcast_into(&mut is_open);
    let mut file = file?;
    if !is_open {
        return Ok(ExitCode::SUCCESS);
    }

    let names = info::all_gather(&world, &mpi::environment::processor_name()?);
    let targets = targets(&mpi, &component, &names);
    let budget = Duration::from_secs(arguments.seconds) / targets.len() as u32;
    for (path, target) in targets {
        let series = measure::compare(&mpi, &component, (&path, target), budget);
        if let Some(file) = &mut file {
            let (origin, target) = (&names[0], &names[target as usize]);
            let findings = component.survey(origin.clone(), vec![0]).findings;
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
    Ok(ExitCode::SUCCESS)
}

/// The first rank that rank 0 reaches by each path, on private memory. It is collective.
fn targets(mpi: &Universe, component: &info::Component, names: &[String]) -> Vec<(String, Rank)> {
    let (world, windows) = (mpi.world(), Windows::new(mpi, false, 1));
    let mut targets = Vec::<(String, Rank)>::new();
    let mut ranks: Vec<_> = (1..world.size()).collect();
    // Libfabric may serve this host too, but is there for the others.
    ranks.sort_by_key(|&rank| names[rank as usize] == names[0]);
    for rank in ranks {
        let path = windows.route(component, rank).0;
        if targets.iter().all(|(known, _)| *known != path) {
            targets.push((path, rank));
        }
    }
    info::all_gather(&world, &targets).swap_remove(0)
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
