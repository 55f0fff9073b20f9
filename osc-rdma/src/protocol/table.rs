//! The protocol table: which protocol serves each class and size of operation on one kind of peer.
//!
//! It is built from what each protocol says that it can do, and nothing overrides it. A new protocol
//! needs its own file, and a place in [`PROTOCOLS`].

use std::{fmt, ptr};

use smallvec::SmallVec;

use super::{
    context::{Class, PeerKind, Protocol},
    device_mapped::DEVICE_MAPPED,
    mapped::MAPPED,
    message::MESSAGE,
    nic_atomic::NIC_ATOMIC,
    peer::NicAtomics,
    rdma::RDMA,
    rdma_vector::RDMA_VECTOR,
    rendezvous::RENDEZVOUS,
    staged::STAGED,
};
use crate::{
    operation::{Action, Operand, Outgoing},
    sizes::Sizes,
};

/// Best first. Each serves those of its sizes that none before it does.
static PROTOCOLS: [&Protocol; 8] =
    [&DEVICE_MAPPED, &STAGED, &NIC_ATOMIC, &MAPPED, &RDMA, &RDMA_VECTOR, &RENDEZVOUS, &MESSAGE];

/// In the order of their values.
const CLASSES: [(Class, &str); 10] = [
    (Class::Put, "put"),
    (Class::Get, "get"),
    (Class::Noncontiguous, "noncontiguous put, get"),
    (Class::Notified, "notified put, get"),
    (Class::Accumulate, "accumulate"),
    (Class::NicAccumulate, "accumulate on the NIC's elements"),
    (Class::DeviceBuffer, "any, on device buffers"),
    (Class::WhileAway, "put, get while it computes"),
    (Class::BurstWhileAway, "a burst of those"),
    (Class::Burst, "put, get behind another"),
];

/// What serves the sizes from some least one up to that of the rule before, if anything does.
type Rule = (usize, Option<&'static Protocol>);

/// For each class, rules in falling order of size.
pub(crate) struct Table([SmallVec<[Rule; 2]>; CLASSES.len()]);

/// The class of an operation on host buffers.
#[inline]
pub(super) fn classify(outgoing: &Outgoing<'_>, nic_atomics: NicAtomics) -> Class {
    let Outgoing { operation, place, notify } = outgoing;
    match (operation.action, operation.origin, operation.result) {
        (Action::Put | Action::Get, ..) if notify.is_some() => Class::Notified,
        (Action::Put, Operand::Run(_), Operand::Run(_)) if place.shape.is_none() => Class::Put,
        (Action::Get, Operand::Run(_), Operand::Run(_)) if place.shape.is_none() => Class::Get,
        (Action::Put | Action::Get, ..) => Class::Noncontiguous,
        (action, ..) if nic_atomics.serve(action) => Class::NicAccumulate,
        _ => Class::Accumulate,
    }
}

/// The size by which a protocol is chosen for an operation of this class.
#[inline]
pub(super) fn size(class: Class, outgoing: &Outgoing<'_>) -> usize {
    match class {
        // The origin's blocks do not count, since the BTL packs them.
        Class::Noncontiguous => {
            outgoing.place.shape.map_or(isize::MAX as usize, |(layout, _)| layout.mean_block())
        }
        _ => outgoing.operation.len,
    }
}

fn is_same(a: &Rule, b: &Rule) -> bool {
    a.1.map(ptr::from_ref) == b.1.map(ptr::from_ref)
}

impl Table {
    pub(crate) fn new(peer: &PeerKind) -> Self {
        Self(CLASSES.map(|(class, _)| {
            let offers = PROTOCOLS.map(|protocol| (protocol.probe)(peer, class));
            let mut bounds: SmallVec<[usize; 8]> = offers.iter().flat_map(Sizes::bounds).collect();
            bounds.sort_unstable();
            let best = |size| offers.iter().position(|sizes| sizes.contains(size));
            let rule = |least| (least, best(least).map(|index| PROTOCOLS[index]));
            let mut rules = SmallVec::<[Rule; 2]>::new();
            for rule in bounds.into_iter().map(rule) {
                if rules.first().is_none_or(|below| !is_same(below, &rule)) {
                    rules.insert(0, rule);
                }
            }
            rules
        }))
    }

    #[inline]
    pub(super) fn find(&self, class: Class, size: usize) -> Option<&'static Protocol> {
        self.0[class as usize].iter().find(|&&(least, _)| size >= least)?.1
    }

    #[inline]
    pub(super) fn select(&self, class: Class, size: usize) -> &'static Protocol {
        self.find(class, size).expect("some protocol serves every size of a class that occurs")
    }

    #[inline]
    pub(super) fn serves(&self, class: Class) -> bool {
        !self.0[class as usize].is_empty()
    }

    /// The classes that are mapped at every size, one bit each.
    pub(crate) fn mapped_classes(&self) -> u8 {
        let is_mapped =
            |rules: &[Rule]| matches!(rules, [(0, Some(only))] if ptr::eq(*only, &MAPPED));
        (0..u8::BITS).zip(&self.0).map(|(class, rules)| u8::from(is_mapped(rules)) << class).sum()
    }
}

/// A line for each rule: operations, sizes and protocol, with tabs between them.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [puts, gets, ..] = &self.0;
        let are_alike = puts.len() == gets.len()
            && puts.iter().zip(gets).all(|(put, get)| put.0 == get.0 && is_same(put, get));
        for (&(class, operations), rules) in CLASSES.iter().zip(&self.0) {
            let operations = match class {
                Class::Put if are_alike => "put, get",
                Class::Get if are_alike => continue,
                _ => operations,
            };
            let of = if class == Class::Noncontiguous { "blocks " } else { "" };
            for (index, &(least, protocol)) in rules.iter().enumerate().rev() {
                let Some(protocol) = protocol else { continue };
                let sizes = match (least, rules[..index].last()) {
                    (0, None) => "any size".into(),
                    (0, Some((end, _))) => format!("{of}under {end} B"),
                    (_, None) => format!("{of}from {least} B"),
                    (_, Some((end, _))) => format!("{of}{least} B to under {end} B"),
                };
                writeln!(f, "{operations}\t{sizes}\t{}", protocol.name)?;
            }
        }
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{super::RdmaRules, *};

    const LARGE: Sizes = Sizes::starting_at(1024);
    const RULES: RdmaRules =
        RdmaRules { is_offloaded: false, put: LARGE, get: LARGE, blocks: LARGE, bypass: LARGE };

    const REMOTE: PeerKind = PeerKind {
        is_mapped: false,
        is_device_mapped: false,
        is_neighbour: false,
        is_dynamic: false,
        rdma: Some(RULES),
        nic_atomics: NicAtomics::NONE,
        has_device: false,
    };

    #[test]
    fn without_a_nic_rdma_is_for_large_plain_copies() {
        let expected = "put, get\tunder 1024 B\tmessage\nput, get\tfrom 1024 B\trdma\n\
            noncontiguous put, get\tany size\tmessage\nnotified put, get\tany size\tmessage\n\
            accumulate\tany size\tmessage\nput, get behind another\tunder 8192 B\tmessage\n";
        assert_eq!(Table::new(&REMOTE).to_string(), expected);
        let select = |peer, len| Table::new(&peer).select(Class::Put, len).name;
        assert_eq!([select(REMOTE, 1023), select(REMOTE, 1024)], ["message", "rdma"]);
        let dynamic = PeerKind { is_dynamic: true, ..REMOTE };
        assert_eq!([select(dynamic, 1023), select(dynamic, 1024)], ["message", "rendezvous"]);
        assert_eq!(select(PeerKind { rdma: None, ..REMOTE }, 1 << 40), "message");
    }

    #[test]
    fn a_nic_serves_the_sizes_that_it_is_given_on_dynamic_windows_too() {
        let get = Sizes::union([0..8, 64..128]).unwrap();
        let rdma = Some(RdmaRules { is_offloaded: true, put: Sizes::ALL, get, ..RULES });
        let table = Table::new(&PeerKind { rdma, is_dynamic: true, ..REMOTE }).to_string();
        let expected = [
            "put\tany size\trdma",
            "get\tunder 8 B\trdma",
            "get\t8 B to under 64 B\tmessage",
            "get\t64 B to under 128 B\trdma",
            "get\tfrom 128 B\tmessage",
            "noncontiguous put, get\tblocks under 1024 B\tmessage",
            "noncontiguous put, get\tblocks from 1024 B\trdma-vector",
        ];
        assert_eq!(table.lines().take(7).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_mapped_peer_is_mapped_but_for_the_nics_elements_and_device_buffers() {
        let nic_atomics = NicAtomics { elements: 1, limit: 1 };
        let table =
            Table::new(&PeerKind { is_mapped: true, nic_atomics, has_device: true, ..REMOTE });
        let served = CLASSES.into_iter().filter(|&(class, _)| table.serves(class));
        let names: Vec<_> = served.map(|(class, _)| table.select(class, 1 << 20).name).collect();
        assert_eq!(names, [&["mapped"; 5][..], &["nic-atomic", "staged"]].concat());
        assert_eq!((table.mapped_classes(), Table::new(&REMOTE).mapped_classes()), (0b11111, 0));
    }
}
