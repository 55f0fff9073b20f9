//! What to change, ranked by the time at stake.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::{Report, sum_by, units};
use crate::format::{Habit, Totals};

/// Advice needs one part in so many of the ranks' time since their first window at stake.
const WORTHWHILE: u64 = 50;
/// Something is a habit from so many calls on.
const HABITUAL: u64 = 200;
/// Windows cost so much more that so many on one rank are enough.
const REMADE_WINDOWS: u64 = 10;

#[derive(Serialize)]
pub(super) struct Advice {
    pub kind: &'static str,
    /// The time at stake.
    pub nanos: u64,
    pub text: String,
}

pub(super) fn all(report: &Report) -> Vec<Advice> {
    let headers = report.profiles.iter().map(|(profile, _)| &profile.header);
    let active = headers
        .filter_map(|header| header.elapsed.checked_sub(header.first_window?))
        .fold(0, u64::saturating_add);
    let mut all: Vec<_> = habits(report)
        .chain(remade_windows(report))
        .chain(hot_locks(report))
        .chain(overloaded_target(report))
        .collect();
    // Some skew between ranks is normal, so this one needs more.
    all.extend(late_rank(report).filter(|advice| advice.nanos >= active / 8));
    all.retain(|advice| advice.nanos >= active / WORTHWHILE);
    all.sort_by_key(|advice| Reverse(advice.nanos));
    all
}

fn habits(report: &Report) -> impl Iterator<Item = Advice> {
    let windows =
        report.profiles.iter().flat_map(|(profile, names)| names.iter().zip(&profile.windows));
    let habits = windows.flat_map(|(name, windows)| {
        windows.habits.iter().map(move |(&habit, &totals)| ((&name.label, habit), totals))
    });
    let advise = |((window, habit), Totals { calls, operations, nanos, .. })| {
        let (kind, what, remedy) = match habit {
            Habit::RoundTrip => (
                "round_trip",
                format!("{calls} flushes or unlocks each waited for one small operation"),
                "Start many operations and flush once, so that they share messages.",
            ),
            Habit::RebuiltDatatype => (
                "rebuilt_datatype",
                format!("{calls} operations had a new datatype like an earlier one"),
                "Commit it once and keep it, and move it by the displacement. That saves its constructors' time too. \
                 If it lists other rows each time, give those to RSRDMA_Get_indexed or its kin instead.",
            ),
            Habit::PrivateMemory => (
                "private_memory",
                format!("{operations} operations went to private memory on their own host"),
                "Take it from MPI_Alloc_mem or MPI_Win_allocate, or run with `rsrdma exec --share-heap`.",
            ),
            Habit::OneByOne => (
                "one_by_one",
                "long runs of small operations were started one by one".into(),
                "Give their indices to one call of RSRDMA_Get_indexed, RSRDMA_Put_indexed, RSRDMA_Accumulate_indexed or \
                 RSRDMA_Fetch_and_op_indexed.",
            ),
            Habit::RemadeWindow => return None,
        };
        let site = report.sites.iter().find(|site| site.habits.contains(&habit));
        let place =
            site.map_or(String::new(), |site| format!(" Most such time is in {}.", site.place()));
        Some(Advice {
            kind,
            nanos,
            text: format!("On the window {window}, {what}.{place} {remedy}"),
        })
    };
    sum_by(habits).into_iter().filter(|(_, totals)| totals.calls >= HABITUAL).filter_map(advise)
}

/// These go by where they were made, since each may have a name of its own.
fn remade_windows(report: &Report) -> impl Iterator<Item = Advice> {
    let mut places = BTreeMap::<_, (u64, u64)>::new();
    for (profile, names) in &report.profiles {
        let remade = names.iter().zip(&profile.windows).filter_map(|(name, windows)| {
            Some((name.place.as_deref(), *windows.habits.get(&Habit::RemadeWindow)?))
        });
        for (place, totals) in sum_by(remade) {
            let (most, nanos) = places.entry(place).or_default();
            (*most, *nanos) = (totals.calls.max(*most), nanos.saturating_add(totals.nanos));
        }
    }
    let habitual = places.into_iter().filter(|(_, (most, _))| *most >= REMADE_WINDOWS);
    habitual.map(|(place, (most, nanos))| Advice {
        kind: "remade_window",
        nanos,
        text: format!(
            "Windows are made again and again in {}: {most} times on one rank, each after another was freed. Make one that \
             is large enough and keep it, or attach each buffer to one window from MPI_Win_create_dynamic.",
            place.unwrap_or("other places")
        ),
    })
}

fn hot_locks(report: &Report) -> impl Iterator<Item = Advice> {
    let hot = report.locks.iter().take(3).filter(|(_, totals)| totals.calls >= HABITUAL / 10);
    hot.map(|((window, rank), totals)| Advice {
        kind: "hot_lock",
        nanos: totals.nanos,
        text: format!(
            "On the window {window}, {} requests found the lock of rank {rank} taken. Accumulates and fetch-and-op are atomic \
             under a shared lock; or else hold it for less long, or spread the data.",
            totals.calls
        ),
    })
}

/// With two ranks, one target is no sign of anything.
fn overloaded_target(report: &Report) -> Option<Advice> {
    let remote = || report.pairs.iter().filter(|((origin, target), _)| origin != target);
    let targets = sum_by(remote().map(|&((_, target), totals)| (target, totals)));
    let &(rank, busiest) = targets.iter().max_by_key(|(_, totals)| totals.operations)?;
    let all = targets.iter().map(|&(_, totals)| totals).sum::<Totals>().operations;
    let origins = remote().filter(|((_, target), _)| *target == rank).count();
    let mean_of_others = (all - busiest.operations) / u64::from(report.ranks - 1).max(1);
    (origins >= 2 && busiest.operations >= HABITUAL && busiest.operations / 4 >= mean_of_others).then(|| Advice {
        kind: "overloaded_target",
        nanos: busiest.nanos,
        text: format!(
            "Rank {rank} is the target of {} of all operations, from {origins} ranks. Spread that data over the ranks, or take \
             more from a shared counter at a time.",
            units::share(busiest.operations, all)
        ),
    })
}

/// The rank that the others wait for at fences is the one that waits least itself.
fn late_rank(report: &Report) -> Option<Advice> {
    let in_fences = report.profiles.iter().map(|(profile, _)| {
        let rows = profile.windows.iter().flat_map(|windows| &windows.rows);
        (
            rows.filter(|row| row.call == "MPI_Win_fence").map(|row| row.totals).sum::<Totals>(),
            profile.header.rank,
        )
    });
    let mut ranks: Vec<_> = in_fences.filter(|(totals, _)| totals.calls >= 3).collect();
    ranks.sort_by_key(|(totals, _)| totals.nanos);
    let (&(least, rank), others) = ranks.split_first()?;
    let median = others.get(others.len() / 2)?.0.nanos;
    (least.nanos < median / 4).then(|| Advice {
        kind: "late_rank",
        nanos: others.iter().map(|(totals, _)| totals.nanos - least.nanos).fold(0, u64::saturating_add),
        text: format!(
            "Rank {rank} comes late to fences: it waits {} in them, and a typical rank {}. Give it less work, or synchronise \
             only neighbours, by post and start or by notified access.",
            units::time(least.nanos),
            units::time(median)
        ),
    })
}
