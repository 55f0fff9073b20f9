//! A window's info keys. A face offers each value, and reports back the one that we answer.

use std::ffi::{CStr, c_int};

use osc_rdma::{Error, Preference};
use rsrdma_abi::Constants;

use super::state::Window;
use crate::{
    gpu::MemoryKinds,
    parameters::{
        Settings,
        kind::{Alignment, Flag, Kind, Number, OneOf, SomeOf},
    },
};

/// Which constructor has made a window.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "these are MPI's names")]
pub enum Flavor {
    Create,
    Allocate,
    Shared,
    Dynamic,
}

impl Flavor {
    /// The name of that function.
    pub fn constructor(self) -> &'static str {
        match self {
            Self::Create => "MPI_Win_create",
            Self::Allocate => "MPI_Win_allocate",
            Self::Shared => "MPI_Win_allocate_shared",
            Self::Dynamic => "MPI_Win_create_dynamic",
        }
    }

    /// Its `MPI_WIN_FLAVOR_` constant.
    pub fn constant(self, mpi: &Constants) -> c_int {
        match self {
            Self::Create => mpi.win_flavor_create,
            Self::Allocate => mpi.win_flavor_allocate,
            Self::Shared => mpi.win_flavor_shared,
            Self::Dynamic => mpi.win_flavor_dynamic,
        }
    }

    /// Whether the window has memory of its own.
    pub fn allocates(self) -> bool {
        matches!(self, Self::Allocate | Self::Shared)
    }

    /// The keys that such a window takes, in the order in which to offer them.
    pub fn keys(self) -> impl Iterator<Item = &'static CStr> {
        [
            c"no_locks",
            c"same_size",
            c"same_disp_unit",
            c"accumulate_ops",
            c"accumulate_order",
            c"accumulate_ordering",
            c"mpi_accumulate_granularity",
            c"acc_single_intrinsic",
            c"rsrdma_protocol",
        ]
        .into_iter()
        .chain((self == Self::Shared).then_some(c"alloc_shared_noncontig"))
        .chain(self.allocates().then_some(c"mpi_minimum_memory_alignment"))
        .chain((self == Self::Allocate).then_some(c"rsrdma_alloc_kind"))
        // The answer to the last depends on the two before it.
        .chain([c"mpi_assert_memory_alloc_kinds", c"mpi_memory_alloc_kinds"])
    }
}

const ORDERINGS: &[&str] = &["rar", "raw", "war", "waw"];

/// The hints in effect for one window.
pub struct Info {
    chosen: Chosen,
    /// Whether the window has been made, after which `chosen` cannot change.
    is_fixed: bool,
    // Of later changes to these, only those to `orderings` reach the engine. All show in `MPI_Win_get_info`.
    no_locks: bool,
    noncontiguous: bool,
    same_size: bool,
    same_disp_unit: bool,
    operations: &'static str,
    orderings: Vec<&'static str>,
    protocol: &'static str,
    granularity: usize,
    asserted_kinds: Option<String>,
}

/// The hints that shape the window.
#[derive(Clone, Copy)]
pub struct Chosen {
    pub(super) no_locks: bool,
    pub(super) single_intrinsic: bool,
    pub(super) orders_accumulates: bool,
    pub(super) preference: Option<Preference>,
    pub(super) noncontiguous: bool,
    pub(super) alignment: usize,
    pub(super) kinds: MemoryKinds,
}

impl Info {
    /// The defaults.
    pub fn new(settings: &Settings) -> Self {
        Self {
            chosen: Chosen {
                no_locks: settings.no_locks,
                single_intrinsic: settings.acc_single_intrinsic,
                orders_accumulates: true,
                preference: None,
                noncontiguous: false,
                alignment: settings.minimum_memory_alignment,
                kinds: MemoryKinds::new(settings),
            },
            is_fixed: false,
            no_locks: settings.no_locks,
            noncontiguous: false,
            same_size: false,
            same_disp_unit: false,
            operations: "same_op_no_op",
            orderings: ORDERINGS.into(),
            protocol: "auto",
            granularity: 0,
            asserted_kinds: None,
        }
    }

    /// Returns the hints to create the window with. Later values cannot change them.
    pub fn fix(&mut self) -> Chosen {
        self.is_fixed = true;
        (self.chosen.no_locks, self.chosen.noncontiguous) = (self.no_locks, self.noncontiguous);
        self.chosen.orders_accumulates = !self.orderings.is_empty();
        self.chosen.preference = match self.protocol {
            "message" => Some(Preference::Message),
            "rdma" => Some(Preference::Rdma),
            _ => None,
        };
        self.chosen
    }

    /// Takes a value if it is valid and can still take effect, and gives the key's value either way. An empty
    /// one only asks.
    pub fn offer(&mut self, key: &str, text: &str) -> Option<String> {
        fn take<K: Kind<Value: ToString>>(kind: K, text: &str, value: &mut K::Value) -> String {
            if !text.is_empty()
                && let Some(offered) = kind.parse(text)
            {
                *value = offered;
            }
            value.to_string()
        }
        let early_text = if self.is_fixed { "" } else { text };
        Some(match key {
            "no_locks" if self.is_fixed && self.chosen.no_locks => true.to_string(),
            "no_locks" => take(Flag, text, &mut self.no_locks),
            "same_size" => take(Flag, text, &mut self.same_size),
            "same_disp_unit" => take(Flag, text, &mut self.same_disp_unit),
            "accumulate_ops" => {
                take(OneOf(&["same_op", "same_op_no_op"]), text, &mut self.operations)
            }
            "accumulate_ordering" | "accumulate_order" => self.offer_orderings(text),
            "mpi_accumulate_granularity" => {
                take(Number(0..=usize::MAX), text, &mut self.granularity)
            }
            "acc_single_intrinsic" => take(Flag, early_text, &mut self.chosen.single_intrinsic),
            "alloc_shared_noncontig" => take(Flag, text, &mut self.noncontiguous),
            "mpi_minimum_memory_alignment" => {
                take(Alignment, early_text, &mut self.chosen.alignment)
            }
            "rsrdma_protocol" => {
                take(OneOf(&["auto", "message", "rdma"]), early_text, &mut self.protocol)
            }
            "rsrdma_alloc_kind" => self.chosen.kinds.offer_allocation(early_text).into(),
            "mpi_assert_memory_alloc_kinds" => {
                if !early_text.is_empty() {
                    self.chosen.kinds.assert(text);
                    self.asserted_kinds = Some(text.into());
                }
                self.asserted_kinds.clone()?
            }
            "mpi_memory_alloc_kinds" => self.chosen.kinds.supported().into(),
            _ => return None,
        })
    }

    /// Whether [`fix`](Self::fix) has been called.
    pub fn is_fixed(&self) -> bool {
        self.is_fixed
    }

    /// Passes on to the window what has been offered since it was made.
    pub fn update(&self, window: &Window) -> Result<(), Error> {
        window.engine.order_accumulates(!self.orderings.is_empty())
    }

    fn offer_orderings(&mut self, text: &str) -> String {
        if text == "none" {
            self.orderings.clear();
        } else if !text.is_empty()
            && let Some(orderings) = SomeOf(ORDERINGS).parse(text)
        {
            self.orderings = orderings;
        }
        if self.orderings.is_empty() { "none".into() } else { self.orderings.join(",") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_what_is_in_effect() {
        let mut info = Info::new(&Settings::read(|_| None));
        let mut offer = |key, text| info.offer(key, text).unwrap();
        assert_eq!(offer("accumulate_ordering", ""), "rar,raw,war,waw");
        assert_eq!(offer("accumulate_order", "waw, rar"), "rar,waw");
        assert_eq!(offer("accumulate_ordering", "sideways"), "rar,waw");
        assert_eq!(offer("accumulate_ordering", "none"), "none");
        assert_eq!(offer("mpi_minimum_memory_alignment", "4096"), "4096");
        assert_eq!(offer("mpi_minimum_memory_alignment", "100"), "4096");
        assert_eq!(offer("no_locks", "yes"), "true");

        let chosen = info.fix();
        assert_eq!((chosen.alignment, chosen.no_locks), (4096, true));
        let mut offer = |key, text| info.offer(key, text).unwrap();
        assert_eq!(offer("no_locks", "false"), "true");
        assert_eq!(offer("acc_single_intrinsic", "true"), "false");
        assert_eq!(offer("same_size", "true"), "true");
    }
}
