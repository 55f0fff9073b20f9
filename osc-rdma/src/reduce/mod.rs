//! The predefined operations, and the elements that they work on.

mod arithmetic;
mod element;
mod floats;
mod kernel;
mod table;

use std::sync::OnceLock;

pub use element::Element;
use kernel::{Kernel, Level};

/// Declares a fieldless enum with `ALL` and a one-byte code for the wire.
macro_rules! coded_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every value, in the order of their codes.
            pub const ALL: [Self; [$(Self::$variant),*].len()] = [$(Self::$variant),*];

            /// The value's name on the wire.
            #[inline]
            pub const fn code(self) -> u8 {
                self as u8
            }

            /// The inverse of [`code`](Self::code).
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }
        }
    };
}
use coded_enum;

coded_enum! {
    /// A predefined MPI operation.
    Op {
        Sum,
        Prod,
        Min,
        Max,
        LogicalAnd,
        LogicalOr,
        LogicalXor,
        BitAnd,
        BitOr,
        BitXor,
        MinLoc,
        MaxLoc,
        Replace,
        NoOp,
    }
}

impl std::fmt::Display for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Sum => "MPI_SUM",
            Self::Prod => "MPI_PROD",
            Self::Min => "MPI_MIN",
            Self::Max => "MPI_MAX",
            Self::LogicalAnd => "MPI_LAND",
            Self::LogicalOr => "MPI_LOR",
            Self::LogicalXor => "MPI_LXOR",
            Self::BitAnd => "MPI_BAND",
            Self::BitOr => "MPI_BOR",
            Self::BitXor => "MPI_BXOR",
            Self::MinLoc => "MPI_MINLOC",
            Self::MaxLoc => "MPI_MAXLOC",
            Self::Replace => "MPI_REPLACE",
            Self::NoOp => "MPI_NO_OP",
        })
    }
}

/// An operation on an element that MPI allows it for, with the best code that this CPU has for it.
#[derive(Clone, Copy, Debug)]
pub struct Reduction(&'static Entry);

#[derive(Debug)]
struct Entry {
    kernel: Kernel,
    op: Op,
    element: Option<Element>,
    unit: u8,
}

impl Entry {
    fn new(level: Level, op: Op, element: Option<Element>) -> Option<Self> {
        let unit = element.map_or(1, Element::size) as u8;
        Some(Self { kernel: table::kernel(level, op, element)?, op, element, unit })
    }
}

impl PartialEq for Reduction {
    fn eq(&self, other: &Self) -> bool {
        (self.op(), self.element()) == (other.op(), other.element())
    }
}

impl Eq for Reduction {}

/// A row for each element, and a last one for mixed types.
type Table = [[Option<Entry>; Op::ALL.len()]; Element::ALL.len() + 1];

/// Not a `LazyLock`, whose check LLVM leaves out of line in an operation's path.
static REDUCTIONS: OnceLock<Table> = OnceLock::new();

#[cold]
fn build_table() -> &'static Table {
    REDUCTIONS.get_or_init(|| {
        let level = Level::best();
        std::array::from_fn(|row| {
            Op::ALL.map(|op| Entry::new(level, op, Element::ALL.get(row).copied()))
        })
    })
}

impl Reduction {
    /// `None` if MPI does not allow it. No element stands for a mixed type, which is taken as bytes and
    /// admits only [`Op::Replace`] and [`Op::NoOp`].
    #[inline(always)]
    pub fn new(op: Op, element: Option<Element>) -> Option<Self> {
        let table = match REDUCTIONS.get() {
            Some(table) => table,
            None => build_table(),
        };
        table[element.map_or(Element::ALL.len(), |element| element as usize)][op as usize]
            .as_ref()
            .map(Self)
    }

    /// The operation.
    #[inline]
    pub fn op(self) -> Op {
        self.0.op
    }

    /// The element, or `None` for a mixed type.
    #[inline]
    pub fn element(self) -> Option<Element> {
        self.0.element
    }

    /// The packed bytes of one element: what an accumulate may be cut at.
    #[inline]
    pub fn unit(self) -> usize {
        self.0.unit.into()
    }

    /// The code for this CPU that combines the packed elements of an origin into those of a target, at
    /// any alignment. It takes the target, the origin and their length.
    ///
    /// The length must be a multiple of the unit, the target readable and writable for as many bytes, and
    /// the origin readable for them unless the operation is [`Op::NoOp`].
    #[inline]
    pub(crate) fn kernel(self) -> Kernel {
        self.0.kernel
    }

    /// As [`kernel`](Self::kernel), for a target that is a C array of pairs with padding. The origin is
    /// another, or packed. `None` for any other element or operation than `MINLOC` and `MAXLOC`.
    pub(crate) fn padded_kernel(self, is_origin_padded: bool) -> Option<Kernel> {
        match is_origin_padded {
            true => table::padded_kernel::<true>(self.op(), self.element()?),
            false => table::padded_kernel::<false>(self.op(), self.element()?),
        }
    }
}

/// The vector instructions that reductions use here: `avx512`, `avx2` or `portable`.
pub fn vector_level() -> &'static str {
    Level::best().name()
}

#[cfg(test)]
mod tests;
