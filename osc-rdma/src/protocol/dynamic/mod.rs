//! How an origin reaches the regions that a dynamic window's ranks attach.
//!
//! | The region is | The origin | Where |
//! |---|---|---|
//! | A neighbour's, and shareable | Maps it at its first use, and needs no protocol | `mapped_regions` |
//! | A neighbour's, and private | Reads its key from the owner's list | [`resolve`] |
//! | On another host, behind a NIC | Asks once for its key, and keeps that until it is revoked | `region_keys` |

mod mapped_regions;
pub(super) mod region_keys;

use std::{ops::Range, task::Poll};

pub(super) use self::mapped_regions::MappedRegions;
use super::state::Context;
use crate::btl::{RemoteRegion, RemoteSlice};

/// The operand for a range of the peer's window, of any flavor. `None` if RDMA cannot reach all of it.
pub(super) fn resolve(context: &mut Context<'_>, range: Range<u64>) -> Poll<Option<RemoteSlice>> {
    let (table, rank) = (&context.window.table, context.peer.rank);
    let len = range.end.wrapping_sub(range.start) as usize;
    if !context.window.regions.is_dynamic() {
        Poll::Ready(table.region(rank).slice(range.start, len))
    } else if table.peer(rank).control.is_some() {
        Poll::Ready(listed_key(context, &range))
    } else {
        region_keys::find(context, range.start, len)
    }
}

/// The operand for a range of the peer's window, if it lies in one listed region.
fn listed_key(context: &Context<'_>, range: &Range<u64>) -> Option<RemoteSlice> {
    let keys = &context.window.table.peer(context.peer.rank).control.as_ref()?.directories()?.keys;
    let listing = keys.find(range, 0)?;
    let published = bytemuck::cast(keys.value(&listing)?);
    RemoteRegion::parse(context.endpoint.state.peer, &published)?
        .slice(range.start - listing.addresses.start, range.end.checked_sub(range.start)? as usize)
}
