//! What a call takes for a rank.

use crate::{ErrorKind, Rank, Result};

/// A [`Rank`], or a `usize` from index arithmetic. Every call that names one rank takes either.
pub trait ToRank: Sealed {}
impl<R: Sealed> ToRank for R {}

pub trait Sealed: Copy {
    fn to_rank(self) -> Result<Rank>;
}

impl Sealed for Rank {
    #[inline(always)]
    fn to_rank(self) -> Result<Rank> {
        Ok(self)
    }
}

impl Sealed for usize {
    #[inline(always)]
    fn to_rank(self) -> Result<Rank> {
        Rank::try_from(self).map_err(|_| ErrorKind::RankTooLarge(self).into())
    }
}
