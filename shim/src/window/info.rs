//! A window's info keys. Open MPI offers us each value, and reports back the one that we answer.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr,
};

use osc_rdma::Preference;

use super::{Module, our_head, slot};
use crate::{
    fault::contain,
    gpu::MemoryKinds,
    ompi::{
        Series, abi, library,
        mpi::{self, Win},
    },
    parameters::{
        Settings,
        kind::{Alignment, Flag, Kind, Number, OneOf, SomeOf},
    },
    process::lock,
};

const ORDERINGS: &[&str] = &["rar", "raw", "war", "waw"];

/// The hints in effect for one window.
pub struct Info {
    chosen: Chosen,
    /// Whether the window has been made, after which `chosen` cannot change.
    is_fixed: bool,
    // Of later changes to these, only those to `orderings` reach the engine. All show in `MPI_Win_get_info`.
    no_locks: bool,
    same_size: bool,
    same_disp_unit: bool,
    operations: &'static str,
    orderings: Vec<&'static str>,
    protocol: &'static str,
    granularity: usize,
    asserted_kinds: Option<String>,
    /// The latest answer, which Open MPI copies before it asks again.
    answer: CString,
    /// The keys whose values at creation were not taken as they were given, each with its answer.
    overruled: Vec<(CString, CString)>,
}

/// The hints that shape the window.
#[derive(Clone, Copy)]
pub struct Chosen {
    pub no_locks: bool,
    pub single_intrinsic: bool,
    pub orders_accumulates: bool,
    pub preference: Option<Preference>,
    pub noncontiguous: bool,
    pub alignment: usize,
    pub kinds: MemoryKinds,
}

impl Info {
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
            same_size: false,
            same_disp_unit: false,
            operations: "same_op_no_op",
            orderings: ORDERINGS.into(),
            protocol: "auto",
            granularity: 0,
            asserted_kinds: None,
            answer: CString::default(),
            overruled: Vec::new(),
        }
    }

    /// Returns the hints to create the window with. Later values cannot change them.
    pub fn fix(&mut self) -> Chosen {
        self.is_fixed = true;
        self.chosen.no_locks = self.no_locks;
        self.chosen.orders_accumulates = !self.orderings.is_empty();
        self.chosen.preference = match self.protocol {
            "message" => Some(Preference::Message),
            "rdma" => Some(Preference::Rdma),
            _ => None,
        };
        self.chosen
    }

    /// Takes a value if it is valid and can still take effect, and gives the key's value either way.
    fn offer(&mut self, key: &str, text: &str) -> Option<String> {
        fn take<K: Kind<Value: ToString>>(kind: K, text: &str, value: &mut K::Value) -> String {
            if let Some(offered) = kind.parse(text) {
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
            "alloc_shared_noncontig" => take(Flag, early_text, &mut self.chosen.noncontiguous),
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

    fn offer_orderings(&mut self, text: &str) -> String {
        if text == "none" {
            self.orderings.clear();
        } else if let Some(orderings) = SomeOf(ORDERINGS).parse(text) {
            self.orderings = orderings;
        }
        if self.orderings.is_empty() { "none".into() } else { self.orderings.join(",") }
    }
}

/// Has Open MPI offer us the keys of this flavor of window, now and in each `MPI_Win_set_info`.
///
/// # Safety
/// `win` must be a window that is being made with `hints`, and have our head as its module.
pub unsafe fn subscribe(win: Win, hints: abi::Hints, flavor: c_int) {
    let is_shared = flavor == mpi::WIN_FLAVOR_SHARED;
    let is_allocated = is_shared || flavor == mpi::WIN_FLAVOR_ALLOCATE;
    let keys = [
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
    .chain(is_shared.then_some(c"alloc_shared_noncontig"))
    .chain(is_allocated.then_some(c"mpi_minimum_memory_alignment"))
    .chain((is_allocated && !is_shared).then_some(c"rsrdma_alloc_kind"))
    // The answer to the last depends on the two before it.
    .chain([c"mpi_assert_memory_alloc_kinds", c"mpi_memory_alloc_kinds"]);
    for key in keys {
        // SAFETY: the caller's promise.
        unsafe { library().subscribe(win, hints, key, subscriber) };
    }
    if library().series == Series::V4_1 {
        // SAFETY: the caller's promise.
        unsafe { correct(win) };
    }
}

/// 4.1 reports the latest value that was set, whatever we answered. So we set the one in effect.
unsafe fn correct(win: Win) {
    let (calls, mut corrections) = (&library().calls, mpi::Info::UNSET);
    // SAFETY: `win` has our head as its module, and the new info object is freed again.
    unsafe {
        let overruled = std::mem::take(&mut lock(&(*slot(win).read()).info).overruled);
        if !overruled.is_empty() && (calls.info_create)(&mut corrections) == mpi::SUCCESS {
            for (key, value) in overruled {
                (calls.info_set)(corrections, key.as_ptr(), value.as_ptr());
            }
            (calls.win_set_info)(win, corrections);
            (calls.info_free)(&mut corrections);
        }
    }
}

unsafe extern "C" fn subscriber(
    win: Win,
    key: *const c_char,
    text: *const c_char,
) -> *const c_char {
    // A subscription cannot be withdrawn, so it outlives the hand-over of a window to another component.
    // SAFETY: Open MPI passes a live window.
    let Some(head) = (unsafe { our_head(win) }) else { return text };
    let answer = || {
        // SAFETY: Open MPI passes two strings.
        let (key, text) = unsafe { (CStr::from_ptr(key), CStr::from_ptr(text)) };
        let mut info = lock(&head.info);
        info.answer =
            CString::new(info.offer(key.to_str().ok()?, text.to_string_lossy().trim())?).ok()?;
        if !info.is_fixed && !text.is_empty() && text != info.answer.as_c_str() {
            let correction = (key.into(), info.answer.clone());
            info.overruled.push(correction);
        }
        if info.is_fixed && key.to_bytes().starts_with(b"accumulate_order") {
            // SAFETY: a window whose hints are fixed, and that is still ours, has its whole module.
            let module = unsafe { &*slot(win).read().cast::<Module>() };
            module.window.order_accumulates(!info.orderings.is_empty()).ok()?;
        }
        Some(info.answer.as_ptr())
    };
    contain(|| Ok(answer())).ok().flatten().unwrap_or(ptr::null())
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
