//! What a program tells MPI about its use of a window.

#![forbid(unsafe_code)]

use crate::{
    ErrorKind, Result,
    sys::{Info, engine::MAX_COUNTERS},
};

/// Processes map shared memory at addresses that agree only within a page.
const MAX_ALIGNMENT: usize = 4096;

/// Which pairs of one origin's accumulate calls to one element must take effect in order.
///
/// ```
/// use rsrdma::AccumulateOrdering;
///
/// let writes_only = AccumulateOrdering { write_after_write: true, ..AccumulateOrdering::NONE };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccumulateOrdering {
    /// A read sees no older value than an earlier read did.
    pub read_after_read: bool,
    /// A read sees earlier writes.
    pub read_after_write: bool,
    /// A read does not see later writes.
    pub write_after_read: bool,
    /// Writes are applied in order.
    pub write_after_write: bool,
}

impl AccumulateOrdering {
    /// Every order is kept, as by default.
    pub const ALL: Self = Self::uniform(true);
    /// No order is kept.
    pub const NONE: Self = Self::uniform(false);

    const fn uniform(kept: bool) -> Self {
        Self {
            read_after_read: kept,
            read_after_write: kept,
            write_after_read: kept,
            write_after_write: kept,
        }
    }

    fn spelling(self) -> String {
        let orders = [
            (self.read_after_read, "rar"),
            (self.read_after_write, "raw"),
            (self.write_after_read, "war"),
            (self.write_after_write, "waw"),
        ];
        let kept: Vec<_> = orders.iter().filter_map(|&(kept, name)| kept.then_some(name)).collect();
        if kept.is_empty() { "none".into() } else { kept.join(",") }
    }
}

/// The settings of a [`WindowBuilder`](crate::WindowBuilder), which must be equal at all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    pub no_locks: bool,
    pub ordering: AccumulateOrdering,
    pub same_op: bool,
    pub single_intrinsic: bool,
    pub alignment: usize,
    pub counters: usize,
    pub max_regions: u32,
    pub on_gpu: bool,
}

impl Hints {
    pub const DEFAULT: Self = Self {
        no_locks: false,
        ordering: AccumulateOrdering::ALL,
        same_op: false,
        single_intrinsic: false,
        alignment: 1,
        counters: 0,
        max_regions: 1024,
        on_gpu: false,
    };

    /// The hints that differ from the default, each as the builder's call that sets it.
    pub fn describe(&self) -> String {
        let calls = self.calls().into_iter().zip(Self::DEFAULT.calls());
        calls.filter(|(set, default)| set != default).map(|(set, _)| format!(", {set}")).collect()
    }

    fn calls(&self) -> [String; 7] {
        let flag = |set: bool, name: &str| if set { format!("{name}()") } else { String::new() };
        [
            flag(self.no_locks, "no_locks"),
            flag(self.same_op, "same_op"),
            flag(self.single_intrinsic, "single_intrinsic"),
            format!("accumulate_ordering({})", self.ordering.spelling()),
            format!("alignment({})", self.alignment),
            format!("counters({})", self.counters),
            format!("max_regions({})", self.max_regions),
        ]
    }

    /// The alignment of a part that holds `T`, if every hint is valid.
    pub fn check<T>(&self) -> Result<usize> {
        let alignment = self.alignment.max(align_of::<T>());
        if !self.alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            let wrong = if alignment > MAX_ALIGNMENT { alignment } else { self.alignment };
            return Err(ErrorKind::Hint(format!(
                "an alignment of {wrong} is not a power of two up to {MAX_ALIGNMENT}"
            ))
            .into());
        }
        check_counters(self.counters)?;
        Ok(alignment)
    }

    pub fn info(&self) -> Info {
        let accumulate_ops = if self.same_op { "same_op" } else { "same_op_no_op" };
        Info::new(&[
            ("accumulate_ordering", self.ordering.spelling()),
            ("accumulate_ops", accumulate_ops.into()),
            // Spelt out, so that no site-wide default makes promises for the program.
            ("no_locks", self.no_locks.to_string()),
            ("acc_single_intrinsic", self.single_intrinsic.to_string()),
            ("same_disp_unit", "true".into()),
            ("alloc_shared_noncontig", "true".into()),
            ("rsrdma_alloc_kind", if self.on_gpu { "cuda:device" } else { "system" }.into()),
        ])
    }
}

pub fn check_counters(count: usize) -> Result<()> {
    if count > MAX_COUNTERS {
        return Err(
            ErrorKind::Hint(format!("{count} counters are more than {MAX_COUNTERS}")).into()
        );
    }
    Ok(())
}
