//! How an origin reaches the bytes of a target, in a window of any flavor.
//!
//! | The memory is | [`resolve`] gives |
//! |---|---|
//! | This rank's, or a neighbour's and shareable | Its mapping, which set-up has made, or in a dynamic window the first use |
//! | Any other that the window was made on | The key that set-up has exchanged |
//! | Attached by a neighbour, and private | The key in the owner's list |
//! | Attached on another host, behind a NIC | The key that `region_keys` asks for once, and keeps until it is revoked |

pub(super) mod region_keys;

use std::{ops::Range, sync::atomic::AtomicUsize};

use super::state::{Context, Resolved};
use crate::{
    btl::{RemoteRegion, RemoteSlice},
    operation::Checked,
    peers::{Peer, PeerTable},
};

/// How all the target bytes of an operation can be reached without the target's CPU.
pub(super) fn resolve(context: &mut Context<'_>, checked: &Checked<'_>) -> Resolved {
    let table = &context.window.table;
    let (peer, first_entry) = (table.peer(context.peer.rank), AtomicUsize::new(0));
    if let Some(start) = mapping(table, peer, checked, || &first_entry) {
        return Resolved::Mapped(start);
    }
    let bytes = checked.target.bounds(checked.operation.len);
    let len = bytes.end.wrapping_sub(bytes.start) as usize;
    match (context.window.regions.is_dynamic(), peer.control) {
        (false, _) => peer.region.slice(bytes.start, len).into(),
        (true, Some(_)) => listed_key(peer, &bytes).into(),
        (true, None) => region_keys::find(context, bytes.start, len),
    }
}

/// The first step of [`resolve`], which takes no lock and so also serves the shortcut round the table.
#[inline(always)]
pub(super) fn mapping<'a>(
    table: &PeerTable,
    peer: &Peer,
    checked: &Checked<'_>,
    last_region: impl FnOnce() -> &'a AtomicUsize,
) -> Option<*mut u8> {
    if peer.memory.is_some() {
        return peer.mapping();
    }
    let regions = table.mapped_regions.as_ref()?;
    let directories =
        peer.control.as_ref().filter(|control| !control.is_remapped())?.directories()?;
    let bytes = checked.target.bounds(checked.operation.len);
    // Nobody has checked the addresses yet, so they may have wrapped.
    if bytes.start > bytes.end {
        return None;
    }
    regions.find(peer.local_rank, directories, &bytes, last_region())
}

fn listed_key(peer: &Peer, bytes: &Range<u64>) -> Option<RemoteSlice> {
    let keys = &peer.control.as_ref()?.directories()?.keys;
    let listing = keys.find(bytes, 0)?;
    RemoteRegion::parse(peer.region.owner(), &bytemuck::cast(keys.value(&listing)?))?
        .slice(bytes.start - listing.addresses.start, bytes.end.checked_sub(bytes.start)? as usize)
}
