//! The steps of one rank in a barrier, which crosses the network only between the leaders of hosts.
//!
//! The ranks of a host arrive at their leader up a binomial tree. The leaders run a dissemination barrier,
//! and release their ranks down the same tree. If there is only one host, all its ranks act as leaders,
//! which takes half the steps.

use smallvec::SmallVec;

use super::BARRIER_ROUNDS;

/// The leaders count their rounds up from zero, and the tree its levels down from below this one.
const RELEASE: u8 = BARRIER_ROUNDS as u8 - 1;

/// One [`Signal::Arrive`](super::Signal::Arrive). Each round of a rank has one sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Signal { to: u32, round: u8 },
    Await { from: u32, round: u8 },
}

pub(crate) type Steps = SmallVec<[Step; 4]>;

/// The steps of rank `own`, given the ranks of its host and the first rank of each host, both in order.
pub(crate) fn steps(own: u32, neighbours: &[u32], leaders: &[u32]) -> Steps {
    if leaders.len() == 1 {
        return dissemination(own, neighbours).collect();
    }
    let (index, levels) = (index_of(own, neighbours), rounds(neighbours));
    assert!(levels + rounds(leaders) <= RELEASE, "too many ranks for a barrier");
    let round = |level: u8| RELEASE - 1 - level;
    let height = levels.min(index.trailing_zeros() as u8);
    let children =
        (0..height).filter_map(|level| Some((*neighbours.get(index + (1 << level))?, level)));

    let arrival = |(from, level)| Step::Await { from, round: round(level) };
    let mut steps: Steps = children.clone().map(arrival).collect();
    if index == 0 {
        steps.extend(dissemination(own, leaders));
    } else {
        let parent = neighbours[index - (1 << height)];
        steps.push(Step::Signal { to: parent, round: round(height) });
        steps.push(Step::Await { from: parent, round: RELEASE });
    }
    steps.extend(children.rev().map(|(to, _)| Step::Signal { to, round: RELEASE }));
    steps
}

fn dissemination(own: u32, ranks: &[u32]) -> impl Iterator<Item = Step> {
    let index = index_of(own, ranks);
    (0..rounds(ranks)).flat_map(move |round| {
        let after = |distance: usize| ranks[(index + distance) % ranks.len()];
        let (to, from) = (after(1 << round), after(ranks.len() - (1 << round)));
        [Step::Signal { to, round }, Step::Await { from, round }]
    })
}

fn rounds(ranks: &[u32]) -> u8 {
    ranks.len().next_power_of_two().ilog2() as u8
}

fn index_of(own: u32, ranks: &[u32]) -> usize {
    ranks.binary_search(&own).expect("a rank is among those of its host")
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::{BTreeSet, HashMap};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each signal carries the ranks that its sender knows to have arrived.
        #[test]
        fn each_rank_hears_of_all_and_only_leaders_cross_hosts(
            hosts in prop::collection::vec(0..6u8, 1..40)
        ) {
            let ranks = || 0..hosts.len() as u32;
            let neighbours = |own: u32| -> Vec<_> {
                ranks().filter(|&rank| hosts[rank as usize] == hosts[own as usize]).collect()
            };
            let leaders: Vec<_> = ranks().filter(|&rank| neighbours(rank)[0] == rank).collect();
            let start = |own| (own, steps(own, &neighbours(own), &leaders), BTreeSet::from([own]));
            let (mut states, mut sent) = (ranks().map(start).collect::<Vec<_>>(), HashMap::new());
            for _ in 0..100 {
                for (own, steps, heard) in &mut states {
                    match steps.first().copied() {
                        Some(Step::Signal { to, round }) => {
                            let are_leaders = leaders.contains(own) && leaders.contains(&to);
                            assert!(are_leaders || neighbours(*own).contains(&to));
                            assert_eq!(sent.insert((to, round), (*own, heard.clone())), None);
                        }
                        Some(Step::Await { from, round }) => {
                            let Some((sender, told)) = sent.get_mut(&(*own, round)) else { continue };
                            assert_eq!(*sender, from);
                            heard.append(told);
                        }
                        None => continue,
                    }
                    steps.remove(0);
                }
            }
            assert!(states.iter().all(|(_, steps, heard)| steps.is_empty() && heard.len() == hosts.len()));
            assert!(sent.values().all(|(_, told)| told.is_empty()), "a signal outlives the barrier");
        }
    }
}
