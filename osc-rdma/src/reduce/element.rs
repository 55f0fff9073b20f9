//! The machine representations of MPI's predefined datatypes.

super::coded_enum! {
    /// The machine representation of a predefined datatype.
    Element {
        I8,
        I16,
        I32,
        I64,
        I128,
        U8,
        U16,
        U32,
        U64,
        U128,
        F16,
        F32,
        F64,
        /// IEEE binary128.
        F128,
        /// C's `long double`: x87 extended precision in 16 bytes on x86-64, binary128 elsewhere.
        LongDouble,
        ComplexF16,
        ComplexF32,
        ComplexF64,
        ComplexF128,
        ComplexLongDouble,
        /// C's `bool`, and Fortran's `LOGICAL*1`. Any value but zero is true; results are 0 or 1.
        Logical8,
        Logical16,
        Logical32,
        Logical64,
        Logical128,
        /// Bits with no numeric meaning.
        Byte,
        /// `MPI_SHORT_INT`. This and the other pairs are a value and its location, for `MINLOC` and `MAXLOC`.
        PairI16I32,
        PairI32I32,
        PairI64I32,
        PairI64I64,
        PairF32I32,
        PairF64I32,
        PairLongDoubleI32,
        PairF32F32,
        PairF64F64,
        /// bfloat16: the upper half of an `F32`.
        BF16,
    }
}

impl Element {
    /// What such elements are, for messages.
    pub(crate) fn family(self) -> &'static str {
        use Element::*;
        match self {
            I8 | I16 | I32 | I64 | I128 => "integers",
            U8 | U16 | U32 | U64 | U128 => "unsigned integers",
            F16 | F32 | F64 | F128 | LongDouble => "reals",
            BF16 => "bfloat16 reals",
            ComplexF16 | ComplexF32 | ComplexF64 | ComplexF128 | ComplexLongDouble => {
                "complex numbers"
            }
            Logical8 | Logical16 | Logical32 | Logical64 | Logical128 => "logicals",
            Byte => "raw data",
            PairI16I32 | PairI32I32 | PairI64I32 | PairI64I64 | PairF32I32 | PairF64I32
            | PairLongDoubleI32 | PairF32F32 | PairF64F64 => "pairs",
        }
    }

    /// No element's [`size`](Self::size) is greater.
    pub const MAX_SIZE: usize = 32;

    /// The bytes of data, without a pair's padding: what `MPI_Type_size` gives.
    #[inline]
    pub const fn size(self) -> usize {
        use Element::*;
        match self {
            I8 | U8 | Logical8 | Byte => 1,
            I16 | U16 | F16 | BF16 | Logical16 => 2,
            I32 | U32 | F32 | ComplexF16 | Logical32 => 4,
            PairI16I32 => 6,
            I64 | U64 | F64 | ComplexF32 | Logical64 | PairI32I32 | PairF32I32 | PairF32F32 => 8,
            PairI64I32 | PairF64I32 => 12,
            I128 | U128 | F128 | LongDouble | ComplexF64 | Logical128 => 16,
            PairI64I64 | PairF64F64 => 16,
            PairLongDoubleI32 => 20,
            ComplexF128 | ComplexLongDouble => 32,
        }
    }

    /// The distance between the elements of a C array, padding included.
    #[inline]
    pub const fn extent(self) -> usize {
        self.size().next_power_of_two()
    }

    /// The unsigned integer with the same bits, for programs that add bytes or compare floats.
    pub const fn as_unsigned(self) -> Option<Self> {
        use Element::*;
        match self {
            Byte => Some(U8),
            F16 | BF16 => Some(U16),
            F32 | ComplexF16 => Some(U32),
            F64 | ComplexF32 | PairI32I32 | PairF32I32 | PairF32F32 => Some(U64),
            F128 | ComplexF64 | PairI64I64 | PairF64F64 => Some(U128),
            _ => None,
        }
    }

    /// The unsigned integer of so many bytes, if that fits a register.
    pub(crate) fn unsigned_of_size(size: usize) -> Option<Self> {
        [Self::U8, Self::U16, Self::U32, Self::U64].into_iter().find(|bits| bits.size() == size)
    }

    /// Whether compare-and-swap is legal on it: integers, logicals and bytes.
    #[inline]
    pub const fn is_comparable(self) -> bool {
        use Element::*;
        matches!(self, I8 | I16 | I32 | I64 | I128 | U8 | U16 | U32 | U64 | U128 | Byte)
            || matches!(self, Logical8 | Logical16 | Logical32 | Logical64 | Logical128)
    }
}
