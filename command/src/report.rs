//! `rsrdma report`: shows the profile that `rsrdma exec --profile` has recorded.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::PathBuf,
    process::ExitCode,
};

use rsrdma_profile::report::Report;

use crate::Outcome;

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 rsrdma exec --profile run1 ./app
  rsrdma report run1
  rsrdma report run1 --html run1.html --trace run1.json";

/// Shows where a job's one-sided time went, and what to change
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The directory that `rsrdma exec --profile` was given
    directory: PathBuf,
    /// Which job, if the directory has several [default: the one that started last]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Also write a page with a heat map of the ranks
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write a timeline in the Chrome trace format, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print all numbers as one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { directory, job, html, trace, json }: Arguments) -> Outcome {
    let report = Report::read(&directory, job.as_deref())?;
    save(html, |file| report.write_html(file))?;
    save(trace, |file| report.write_trace(file))?;
    let printed =
        if json { report.write_json(io::stdout()) } else { write!(io::stdout(), "{report}") };
    match printed {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn save(
    path: Option<PathBuf>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), String> {
    let Some(path) = path else { return Ok(()) };
    let saved = File::create(&path)
        .map(BufWriter::new)
        .and_then(|mut file| write(&mut file).and(file.flush()));
    saved.map_err(|cause| format!("cannot write {}: {cause}", path.display()))
}
