//! Prints each finding once in the whole job.

use super::cells;
use crate::{rank, say};

/// Prints this rank's new findings, except those that another rank has printed.
pub fn announce() {
    for finding in rank::with(|rank| rank.take_unprinted()).unwrap_or_default() {
        if cells::claim(finding.key()) {
            say(finding);
        }
    }
}
