//! Finds the files of one job, and says what they lack.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use super::units;
use crate::format::{EXTENSION, Profile};

/// Why there is no report at all.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ReadError {
    #[error("cannot read the directory {}: {cause}", directory.display())]
    Directory { directory: PathBuf, cause: io::Error },
    #[error("{} holds no profile{why}; `rsrdma exec --profile DIR` records one", directory.display())]
    NoProfile { directory: PathBuf, why: String },
}

/// At least one profile, in the order of the ranks, and notes for the reader.
pub(super) fn read(
    directory: &Path,
    job: Option<&str>,
) -> Result<(Vec<Profile>, Vec<String>), ReadError> {
    let listed = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: BTreeSet<PathBuf> =
        listed.map_err(|cause| ReadError::Directory { directory: directory.into(), cause })?;
    let (mut profiles, mut faults) = (Vec::new(), Vec::new());
    for path in
        paths.iter().filter(|path| path.extension().is_some_and(|ending| ending == EXTENSION))
    {
        let name = path.file_name().unwrap_or_default().display();
        match fs::read(path).map(|bytes| Profile::read(&bytes)) {
            Ok(Ok((profile, damage))) => {
                profiles.push((profile, damage.map(|damage| format!("{name} {damage}"))))
            }
            Ok(Err(damage)) => faults.push(format!("{name} {damage}")),
            Err(cause) => faults.push(format!("{name} cannot be read: {cause}")),
        }
    }

    let headers = || profiles.iter().map(|(profile, _)| &profile.header);
    let wanted = headers().filter(|header| job.is_none_or(|job| job == header.job));
    let Some(last) = wanted.max_by_key(|header| header.started).cloned() else {
        let of_job = job.map(|job| format!(" of the job {job}"));
        let why = of_job.into_iter().chain(faults.first().map(|fault| format!(": {fault}")));
        return Err(ReadError::NoProfile { directory: directory.into(), why: why.collect() });
    };
    let others: BTreeSet<_> =
        headers().map(|header| header.job.clone()).filter(|job| *job != last.job).collect();
    profiles.retain(|(profile, _)| {
        (&profile.header.job, profile.header.ranks) == (&last.job, last.ranks)
    });
    profiles.sort_by_key(|(profile, _)| profile.header.rank);
    profiles.dedup_by_key(|(profile, _)| profile.header.rank);
    let (profiles, damages): (Vec<_>, Vec<_>) = profiles.into_iter().unzip();
    faults.extend(damages.into_iter().flatten());

    let has_file =
        |rank: &u32| profiles.binary_search_by_key(rank, |profile| profile.header.rank).is_ok();
    let missing = (0..last.ranks).filter(|rank| !has_file(rank)).map(|rank| rank.to_string());
    let unfinished = || profiles.iter().filter(|profile| !profile.header.finalized);
    let ended_early = unfinished().map(|profile| profile.header.rank.to_string());
    let stuck = unfinished().filter_map(|profile| {
        let span = profile.unfinished.iter().max_by_key(|span| span.nanos)?;
        Some(format!(
            "rank {} in {} for {}",
            profile.header.rank,
            span.call,
            units::time(span.nanos)
        ))
    });
    let notes = [
        note("This report is partial: ", faults.into_iter()),
        note("This report is partial: there is no profile of rank ", missing),
        note("This report is partial: it ends before MPI_Finalize on rank ", ended_early),
        note("Calls that had not returned: ", stuck),
        note(
            &format!("This is the job {}. With --job, the directory also has ", last.job),
            others.into_iter(),
        ),
    ];
    Ok((profiles, notes.into_iter().flatten().collect()))
}

/// A sentence that lists the first few items, if there are any.
fn note(opening: &str, mut items: impl Iterator<Item = String>) -> Option<String> {
    let first: Vec<_> = items.by_ref().take(8).collect();
    let more = if items.next().is_some() { ", and more" } else { "" };
    (!first.is_empty())
        .then(|| format!("{opening}{}{more}.", first.join(", ")).replace(char::is_control, " "))
}
