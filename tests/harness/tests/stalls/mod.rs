//! What the ranks of `gpu_held.c` say where an operation has to wait for a kernel.

use rsrdma_harness::Job;

/// Each case that was held must have both ends say so. Returns how many were.
pub fn name_the_gpu(job: Job) -> usize {
    let outcome = job.spread(3, 2).param("stall_seconds", 1).succeeds();
    let lines = |words: &[&str]| {
        outcome.stderr.lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
    };
    let (peers, own) = (lines(&["held a peer"]), lines(&["held its own rank"]));
    let of_target = lines(&["rank 1: operations have waited 1 s for this rank's GPU"]);
    let of_origin = lines(&["rank 2: still waiting", "for rank 1", "a kernel that holds its GPU"]);
    let of_itself = lines(&["rank 1: still waiting", "for this rank's GPU"]);
    assert!(of_target >= peers + own && of_origin >= peers && of_itself >= own, "{outcome}");
    assert_eq!(lines(&["still waiting"]), of_origin + of_itself, "a peer is blamed: {outcome}");
    println!("{}", outcome.stderr);
    peers + own
}
