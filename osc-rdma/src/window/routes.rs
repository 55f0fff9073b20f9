//! Prints every route that [`select`] can choose for a kind of peer, as `rsrdma info` shows them.

use std::fmt;

use crate::{
    peers::PeerKind,
    protocol::select::{
        Buffers, CALLS_PER_WAKE_UP, FALLBACK, Key, Operation, Protocol, TargetState, WORTH_SHARING,
        select,
    },
};

const PUT: Key = Key {
    operation: Operation::Put,
    is_contiguous: true,
    is_indexed: false,
    is_notified: false,
    lacks_device_key: false,
    buffers: Buffers::Host,
    target: TargetState::Idle,
    size: 0,
};

/// The route of each range of sizes, by the least of them, rising.
type Routes = Vec<(usize, String)>;

impl PeerKind {
    fn routes(&self, key: Key) -> Routes {
        let thresholds =
            self.rdma.iter().flat_map(|rdma| [&rdma.put, &rdma.get, &rdma.blocks, &rdma.bypass]);
        let mut sizes: Vec<_> = thresholds.flat_map(|sizes| sizes.bounds()).collect();
        sizes.extend([0, WORTH_SHARING]);
        sizes.sort_unstable();
        let route = |size| match select(self, Key { size, ..key }) {
            staged @ Protocol::Staged => {
                let then = select(self, Key { size, buffers: Buffers::Copies, ..key });
                (size, format!("{}, then {}", staged.name(), then.name()))
            }
            protocol => (size, protocol.name().into()),
        };
        let mut routes: Routes = sizes.into_iter().map(route).collect();
        routes.dedup_by(|next, last| next.1 == last.1);
        routes
    }

    /// The cases that can occur, each with its routes. A busy target is left out where it changes nothing.
    fn cases(&self) -> Vec<(String, Key, Routes)> {
        let mut cases = Vec::new();
        let copies = |target| {
            [Operation::Put, Operation::Get]
                .map(|operation| self.routes(Key { operation, target, ..PUT }))
        };
        let mut add_copies = |when: &str, target| match copies(target) {
            both if target == TargetState::Busy && both == copies(TargetState::Idle) => {}
            [put, get] if put == get => cases.push((format!("put, get{when}"), PUT, put)),
            [put, get] => {
                cases.extend([(format!("put{when}"), PUT, put), (format!("get{when}"), PUT, get)])
            }
        };
        add_copies("", TargetState::Idle);
        add_copies(" behind another", TargetState::Busy);
        if self.may_be_away() {
            add_copies(" while it computes", TargetState::Away);
            add_copies(
                &format!(" while it computes, after {CALLS_PER_WAKE_UP}"),
                TargetState::LongAway,
            );
        }
        if self.is_raced() {
            add_copies(" while messages prove faster", TargetState::Responsive);
        }
        let of = |operation| Key { operation, ..PUT };
        let on_device = |operation| Key { buffers: Buffers::Device, ..of(operation) };
        let indexed = |operation| Key { is_indexed: true, is_contiguous: false, ..of(operation) };
        let reaches_device =
            self.has_device && self.rdma.is_some_and(|rdma| rdma.takes_device_buffers);
        let others = [
            (true, "noncontiguous put, get", Key { is_contiguous: false, ..PUT }),
            (true, "notified put, get", Key { is_notified: true, ..PUT }),
            (!self.is_dynamic, "indexed get", indexed(Operation::Get)),
            (!self.is_dynamic, "indexed put, accumulate", indexed(Operation::Put)),
            (true, "accumulate", of(Operation::Accumulate)),
            (
                self.has_nic_atomics,
                "accumulate on the NIC's elements",
                of(Operation::NicAccumulate),
            ),
            (
                self.is_device_mapped,
                "accumulate that the GPU has no atomic for",
                of(Operation::OwnersAccumulate),
            ),
            (reaches_device, "put, get, on device buffers", on_device(Operation::Put)),
            (reaches_device, "any other, on device buffers", on_device(Operation::Accumulate)),
            (
                self.has_device && !reaches_device,
                "any, on device buffers",
                on_device(Operation::Put),
            ),
            (
                self.has_device && self.has_nic_atomics,
                "the NIC's elements, on device buffers",
                on_device(Operation::NicAccumulate),
            ),
        ];
        let occurring = others.into_iter().filter(|&(occurs, ..)| occurs);
        cases.extend(occurring.map(|(_, name, key)| (name.into(), key, self.routes(key))));
        cases
    }
}

/// A line for each route: operations, sizes and protocol, with tabs between them.
impl fmt::Display for PeerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_dynamic && self.is_neighbour {
            writeln!(f, "any, in a shareable region\tany size\t{}", Protocol::Mapped.name())?;
        }
        let mut has_rdma = false;
        for (operations, key, routes) in self.cases() {
            let of = if key.is_contiguous { "" } else { "blocks " };
            for (index, (least, route)) in routes.iter().enumerate() {
                let sizes = match (least, routes.get(index + 1)) {
                    (0, None) => "any size".into(),
                    (0, Some((end, _))) => format!("{of}under {end} B"),
                    (_, None) => format!("{of}from {least} B"),
                    (_, Some((end, _))) => format!("{of}{least} B to under {end} B"),
                };
                has_rdma |= route.starts_with(Protocol::Rdma.name());
                writeln!(f, "{operations}\t{sizes}\t{route}")?;
            }
        }
        if self.is_mapped {
            writeln!(f, "any, once its pages are replaced\tany size\t{}", FALLBACK.name())?;
        }
        if has_rdma {
            writeln!(f, "what RDMA declines\tany size\t{}", FALLBACK.name())?;
        }
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{peers::RdmaRules, sizes::Sizes};

    const LARGE: Sizes = Sizes::starting_at(1024);
    const RULES: RdmaRules = RdmaRules {
        is_offloaded: false,
        takes_device_buffers: false,
        races_messages: false,
        put: LARGE,
        get: LARGE,
        blocks: LARGE,
        bypass: LARGE,
    };

    const REMOTE: PeerKind = PeerKind {
        is_mapped: false,
        is_on_device: false,
        is_device_mapped: false,
        is_neighbour: false,
        is_dynamic: false,
        rdma: Some(RULES),
        has_nic_atomics: false,
        has_device: false,
    };

    fn lines(peer: PeerKind, start: &str) -> Vec<String> {
        let table = peer.to_string();
        table
            .lines()
            .filter(|line| line.starts_with(start))
            .map(|line| line.replace('\t', ": "))
            .collect()
    }

    #[test]
    fn without_a_nic_rdma_is_for_large_plain_copies() {
        let expected = [
            "put, get: under 1024 B: message",
            "put, get: from 1024 B: rdma",
            "put, get behind another: under 8192 B: message",
            "put, get behind another: from 8192 B: rdma",
            "noncontiguous put, get: any size: message",
            "notified put, get: any size: message",
            "indexed get: any size: indexed",
            "indexed put, accumulate: any size: indexed",
            "accumulate: any size: message",
            "what RDMA declines: any size: message",
        ];
        assert_eq!(lines(REMOTE, ""), expected);
        assert_eq!(
            lines(PeerKind { is_dynamic: true, ..REMOTE }, "put"),
            ["put, get: any size: message"]
        );
        assert_eq!(
            lines(PeerKind { rdma: None, ..REMOTE }, "put"),
            ["put, get: any size: message"]
        );
    }

    #[test]
    fn a_nic_serves_the_sizes_that_it_is_given_on_dynamic_windows_too() {
        let get = Sizes::union([0..8, 64..128]).unwrap();
        let rdma = Some(RdmaRules { is_offloaded: true, put: Sizes::ALL, get, ..RULES });
        let expected = [
            "put: any size: rdma",
            "get: under 8 B: rdma",
            "get: 8 B to under 64 B: message",
            "get: 64 B to under 128 B: rdma",
            "get: from 128 B: message",
            "noncontiguous put, get: blocks under 1024 B: message",
            "noncontiguous put, get: blocks from 1024 B: rdma-vector",
        ];
        assert_eq!(lines(PeerKind { rdma, is_dynamic: true, ..REMOTE }, "")[..7], expected);
    }

    #[test]
    fn the_first_few_copies_pass_a_neighbour_that_computes() {
        let expected = [
            "put, get while it computes: any size: rdma",
            "put, get while it computes, after 8: under 1024 B: message",
            "put, get while it computes, after 8: from 1024 B: rdma",
        ];
        assert_eq!(lines(PeerKind { is_neighbour: true, ..REMOTE }, "put, get while"), expected);
    }

    #[test]
    fn a_mapped_peer_is_mapped_but_for_the_nics_elements_and_device_buffers() {
        let peer = PeerKind { is_mapped: true, has_nic_atomics: true, has_device: true, ..REMOTE };
        let expected = [
            "accumulate: any size: mapped",
            "accumulate on the NIC's elements: any size: nic-atomic",
            "any, on device buffers: any size: staged, then mapped",
            "any, once its pages are replaced: any size: message",
        ];
        assert_eq!(lines(peer, "a"), expected);
    }

    #[test]
    fn a_nic_that_takes_device_buffers_leaves_only_the_rest_to_be_staged() {
        let rdma =
            RdmaRules { is_offloaded: true, takes_device_buffers: true, put: Sizes::ALL, ..RULES };
        let peer = PeerKind { has_device: true, rdma: Some(rdma), ..REMOTE };
        assert_eq!(lines(peer, "put, get, on"), ["put, get, on device buffers: any size: rdma"]);
        let others = "any other, on device buffers: any size: staged, then message";
        assert_eq!(lines(peer, "any"), [others]);
    }

    #[test]
    fn the_owner_applies_what_the_origins_device_cannot() {
        let peer = PeerKind { is_device_mapped: true, has_device: true, rdma: None, ..REMOTE };
        let expected = [
            "accumulate: any size: device-mapped",
            "accumulate that the GPU has no atomic for: any size: staged, then message",
            "any, on device buffers: any size: device-mapped",
        ];
        assert_eq!(lines(peer, "a"), expected);
    }
}
