//! The protocol table: which protocol serves each class and size of operation on one kind of peer.
//!
//! It is built from what each protocol says that it can do, and nothing overrides it. A new protocol
//! needs its own file, and a place in [`PROTOCOLS`].

use std::{fmt, ptr};

use super::{
    context::{Class, PeerKind, Protocol},
    device_mapped::DEVICE_MAPPED,
    mapped::MAPPED,
    message::MESSAGE,
    nic_atomic::NIC_ATOMIC,
    peer::NicAtomics,
    rdma::RDMA,
    rendezvous::RENDEZVOUS,
    staged::STAGED,
};
use crate::{
    layout::Footprint,
    operation::{Action, Operand, Outgoing},
};

/// Best first. Each serves the sizes from its own threshold up to that of any before it.
static PROTOCOLS: [&Protocol; 7] =
    [&DEVICE_MAPPED, &STAGED, &NIC_ATOMIC, &MAPPED, &RDMA, &RENDEZVOUS, &MESSAGE];

/// In the order of their values.
const CLASSES: [(Class, &str); 7] = [
    (Class::Contiguous, "put, get"),
    (Class::Noncontiguous, "noncontiguous put, get"),
    (Class::Notified, "notified put, get"),
    (Class::Accumulate, "accumulate"),
    (Class::NicAccumulate, "accumulate on the NIC's elements"),
    (Class::DeviceBuffer, "any, on device buffers"),
    (Class::ContiguousWhileAway, "put, get while it computes"),
];

/// For each class, protocols with the least size that each serves, in falling order of that size.
pub(crate) struct Table([Vec<(usize, &'static Protocol)>; CLASSES.len()]);

/// The class of an operation on host buffers.
#[inline]
pub(super) fn classify(outgoing: &Outgoing<'_>, nic_atomics: NicAtomics) -> Class {
    let Outgoing { operation, place, notify } = outgoing;
    match (operation.action, operation.origin, operation.result) {
        (Action::Put | Action::Get, ..) if notify.is_some() => Class::Notified,
        (Action::Put | Action::Get, Operand::Run(_), Operand::Run(_)) if place.shape.is_none() => {
            Class::Contiguous
        }
        (Action::Put | Action::Get, ..) => Class::Noncontiguous,
        (action, ..) if nic_atomics.serve(action) => Class::NicAccumulate,
        _ => Class::Accumulate,
    }
}

impl Table {
    pub(crate) fn new(peer: &PeerKind) -> Self {
        Self(CLASSES.map(|(class, _)| {
            let mut rules = Vec::<(usize, _)>::new();
            for protocol in PROTOCOLS {
                let least = (protocol.probe)(peer, class);
                let serves_some =
                    |least: &usize| rules.last().is_none_or(|(taken, _)| least < taken);
                rules.extend(least.filter(serves_some).map(|least| (least, protocol)));
            }
            rules
        }))
    }

    #[inline]
    pub(super) fn select(&self, class: Class, len: usize) -> &'static Protocol {
        let rule = self.0[class as usize].iter().find(|&&(least, _)| len >= least);
        rule.expect("some protocol serves every size of a class that occurs").1
    }

    /// The name of the protocol for an operation on host buffers that are contiguous.
    pub(crate) fn name(&self, is_atomic: bool, target: Footprint) -> &'static str {
        let class = match (is_atomic, target.contiguous) {
            (true, _) => Class::Accumulate,
            (false, true) => Class::Contiguous,
            (false, false) => Class::Noncontiguous,
        };
        self.select(class, target.len).name
    }

    #[inline]
    pub(super) fn serves(&self, class: Class) -> bool {
        !self.0[class as usize].is_empty()
    }

    /// The classes that are mapped at every size, one bit each.
    pub(crate) fn mapped_classes(&self) -> u8 {
        let is_mapped =
            |rules: &[(usize, &Protocol)]| matches!(rules, &[(0, only)] if ptr::eq(only, &MAPPED));
        (0..).zip(&self.0).map(|(class, rules)| u8::from(is_mapped(rules)) << class).sum()
    }
}

/// A line for each rule: operations, sizes and protocol, with tabs between them.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((_, operations), rules) in CLASSES.iter().zip(&self.0) {
            for (index, &(least, protocol)) in rules.iter().enumerate().rev() {
                let sizes = match (least, rules[..index].last()) {
                    (0, None) => "any size".into(),
                    (0, Some((end, _))) => format!("under {end} B"),
                    (_, None) => format!("from {least} B"),
                    (_, Some((end, _))) => format!("{least} B to under {end} B"),
                };
                writeln!(f, "{operations}\t{sizes}\t{}", protocol.name)?;
            }
        }
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const REMOTE: PeerKind = PeerKind {
        is_mapped: false,
        is_device_mapped: false,
        is_neighbour: false,
        is_dynamic: false,
        rdma_threshold: Some(1024),
        nic_atomics: NicAtomics::NONE,
        has_device: false,
    };

    #[test]
    fn rdma_is_for_large_plain_copies() {
        let expected = "put, get\tunder 1024 B\tmessage\nput, get\tfrom 1024 B\trdma\n\
            noncontiguous put, get\tany size\tmessage\nnotified put, get\tany size\tmessage\n\
            accumulate\tany size\tmessage\n";
        assert_eq!(Table::new(&REMOTE).to_string(), expected);
        let select = |peer, len| Table::new(&peer).select(Class::Contiguous, len).name;
        assert_eq!([select(REMOTE, 1023), select(REMOTE, 1024)], ["message", "rdma"]);
        let dynamic = PeerKind { is_dynamic: true, ..REMOTE };
        assert_eq!([select(dynamic, 4095), select(dynamic, 4096)], ["message", "rendezvous"]);
        assert_eq!(select(PeerKind { rdma_threshold: None, ..REMOTE }, usize::MAX), "message");
    }

    #[test]
    fn a_mapped_peer_is_mapped_but_for_the_nics_elements_and_device_buffers() {
        let nic_atomics = NicAtomics { elements: 1, limit: 1 };
        let table =
            Table::new(&PeerKind { is_mapped: true, nic_atomics, has_device: true, ..REMOTE });
        let served = CLASSES.into_iter().filter(|&(class, _)| table.serves(class));
        let names: Vec<_> = served.map(|(class, _)| table.select(class, 1 << 20).name).collect();
        assert_eq!(names, ["mapped", "mapped", "mapped", "mapped", "nic-atomic", "staged"]);
        assert_eq!((table.mapped_classes(), Table::new(&REMOTE).mapped_classes()), (0b1111, 0));
    }
}
