//! Real transfers from the first rank of each host to the last rank of every host.

#![forbid(unsafe_code)]

use mpi::traits::Communicator;
use rsrdma::{Lock, Rank, Universe, Window, WindowBuilder, flavor::Fixed, op::Sum};
use serde::{Deserialize, Serialize};

use super::host::Host;

/// 1 MiB, which is enough for every transport to take its way for bulk data.
const WORDS: usize = 1 << 17;

#[derive(Clone, Deserialize, Serialize)]
pub struct Trial {
    pub from: String,
    pub to: String,
    /// `allocated` or `private`, which differ only within a host.
    pub memory: String,
    /// `None` if no window could be made.
    pub path: Option<String>,
    pub error: Option<String>,
}

/// Collective. Returns the trials of which this rank was the origin.
pub fn try_all(mpi: &Universe, hosts: &[Host]) -> Vec<Trial> {
    let world = mpi.world();
    let target_of = |host: &Host| *host.ranks.last().expect("a host has a rank");
    let words = if hosts.iter().any(|host| target_of(host) == world.rank()) { WORDS } else { 0 };
    let home = hosts.iter().position(|host| host.ranks[0] == world.rank());
    // Each origin starts with its own host, so that they do not all queue at one target.
    let everywhere: Vec<_> =
        home.into_iter().flat_map(|home| hosts[home..].iter().chain(&hosts[..home])).collect();
    let at_home = &everywhere[..everywhere.len().min(1)];

    let mut trials = Vec::new();
    let mut note = |memory: &str, to: &Host, (path, error)| {
        trials.push(Trial {
            from: everywhere[0].name.clone(),
            to: to.name.clone(),
            memory: memory.into(),
            path,
            error,
        });
    };
    let mut window = WindowBuilder::new(mpi, &world).allocate(words).ok();
    for to in &everywhere {
        note("allocated", to, try_one(window.as_mut(), target_of(to)));
    }
    drop(window);
    let mut window = WindowBuilder::new(mpi, &world).create(vec![0; words]).ok();
    for to in at_home {
        note("private", to, try_one(window.as_mut(), target_of(to)));
    }
    trials
}

/// The path, and what went wrong.
fn try_one<F: Fixed>(
    window: Option<&mut Window<'_, u64, F>>,
    target: Rank,
) -> (Option<String>, Option<String>) {
    let Some(window) = window else {
        return (None, Some("no window could be made, for the reason on stderr".into()));
    };
    let (path, origin) = (window.path(target), window.rank() as u64);
    let sent: Vec<u64> = (0..WORDS as u64).map(|index| origin << 32 | index).collect();
    let mut fetched = vec![0; WORDS];
    let outcome = window.lock(Lock::Exclusive, &[target], |epoch| {
        epoch.put(&sent[..], target, 0)?;
        epoch.flush(target)?;
        epoch.accumulate(&sent[..], target, 0, Sum)?;
        epoch.flush(target)?;
        epoch.get(&mut fetched[..], target, 0)
    });
    let error = match outcome {
        Err(error) => Some(error.to_string()),
        Ok(()) if path.is_none() => Some("another component than rsrdma served the window".into()),
        Ok(()) => (sent.iter().zip(&fetched).position(|(sent, fetched)| 2 * sent != *fetched))
            .map(|index| format!("word {index} came back wrong")),
    };
    (path.map(Into::into), error)
}
