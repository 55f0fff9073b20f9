//! The predefined datatypes and operations, by the names of Open MPI's objects.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::LazyLock,
};

use osc_rdma::{
    layout::Layout,
    reduce::{
        Element::{self, *},
        Op,
    },
};
use rustc_hash::FxHashMap;

use super::{LAYOUTS, contents};
use crate::ompi::{
    library,
    mpi::{self, Datatype},
};

/// Elements of one meaning. A type is the one of its size, which depends on how Open MPI was built.
pub(super) type Family = &'static [Element];

pub(super) const SIGNED: Family = &[I8, I16, I32, I64, I128];
const UNSIGNED: Family = &[U8, U16, U32, U64, U128];
pub(super) const C_REAL: Family = &[F16, F32, F64, LongDouble];
pub(super) const C_COMPLEX: Family = &[ComplexF16, ComplexF32, ComplexF64, ComplexLongDouble];
const FORTRAN_COMPLEX: Family = &[ComplexF16, ComplexF32, ComplexF64, ComplexF128];

/// MPI has no arithmetic on characters, but programs count on the one that Open MPI and MPICH give them.
const FAMILIES: &[(Family, &str)] = &[
    (
        SIGNED,
        "signed_char short int long long_long_int int8_t int16_t int32_t int64_t aint offset count",
    ),
    (SIGNED, "integer integer1 integer2 integer4 integer8 integer16"),
    (UNSIGNED, "unsigned_char unsigned_short unsigned unsigned_long unsigned_long_long character"),
    (UNSIGNED, "uint8_t uint16_t uint32_t uint64_t"),
    (if c_char::MIN == 0 { UNSIGNED } else { SIGNED }, "char"),
    (if libc::wchar_t::MIN == 0 { UNSIGNED } else { SIGNED }, "wchar"),
    (C_REAL, "short_float float double long_double"),
    (&[F16, F32, F64, F128], "real dblprec real2 real4 real8 real16"),
    (
        C_COMPLEX,
        "c_short_float_complex c_complex c_float_complex c_double_complex c_long_double_complex",
    ),
    (C_COMPLEX, "cxx_sfltcplex cxx_cplex cxx_dblcplex cxx_ldblcplex ldblcplex"),
    (FORTRAN_COMPLEX, "cplex dblcplex complex4 complex8 complex16 complex32"),
    (
        &[Logical8, Logical16, Logical32, Logical64, Logical128],
        "c_bool cxx_bool logical logical1 logical2 logical4 logical8 logical16",
    ),
    (&[Byte], "byte packed"),
    (&[PairI16I32, PairI32I32, PairI64I32], "short_int 2int long_int"),
    (&[PairF32I32, PairF64I32, PairLongDoubleI32], "float_int double_int longdbl_int"),
    (&[PairI32I32, PairI64I64], "2integer"),
    (&[PairF32F32, PairF64F64], "2real 2dblprec"),
];

const OPS: [(Op, &str); Op::ALL.len()] = [
    (Op::Sum, "sum"),
    (Op::Prod, "prod"),
    (Op::Min, "min"),
    (Op::Max, "max"),
    (Op::LogicalAnd, "land"),
    (Op::LogicalOr, "lor"),
    (Op::LogicalXor, "lxor"),
    (Op::BitAnd, "band"),
    (Op::BitOr, "bor"),
    (Op::BitXor, "bxor"),
    (Op::MinLoc, "minloc"),
    (Op::MaxLoc, "maxloc"),
    (Op::Replace, "replace"),
    (Op::NoOp, "no_op"),
];

/// The handle of a predefined datatype, if this Open MPI has it.
pub(super) fn named(name: &str) -> Option<Datatype> {
    library().object(&format!("ompi_mpi_{name}")).map(Datatype)
}

/// The layout of the member of `family` that has `size` bytes.
pub(super) fn member(family: Family, size: usize) -> Option<Layout> {
    family.iter().find(|element| element.size() == size).map(|&element| Layout::of(element).clone())
}

/// The number type that `include/rsrdma.h` means by a vector of one `MPI_UINT16_T` with this stride.
///
/// Such a stride changes nothing for MPI. Unlike a name or an attribute, it survives in the copies that
/// `MPI_Type_get_contents` gives of a datatype's members.
pub(super) fn tagged(old: &Layout, stride: isize) -> Option<Layout> {
    let element = match &i32::try_from(stride).ok()?.to_be_bytes() {
        b"fp16" => F16,
        b"bf16" => BF16,
        _ => return None,
    };
    ptr::eq(old, layouts().get(&named("uint16_t")?)?).then(|| Layout::of(element).clone())
}

/// Every predefined datatype that has data in this build of Open MPI.
pub(super) fn layouts() -> &'static FxHashMap<Datatype, Layout> {
    static PREDEFINED: LazyLock<FxHashMap<Datatype, Layout>> = LazyLock::new(|| {
        let find = |family, name, members| {
            let handle = named(name)?;
            // SAFETY: the handle is that of a predefined datatype.
            let layout = member(family, unsafe { contents::size(handle) }.ok()? / members)?;
            Some((handle, if members == 1 { layout } else { layout.array(members).ok()? }))
        };
        let single = FAMILIES
            .iter()
            .flat_map(|&(family, names)| names.split(' ').map(move |name| find(family, name, 1)));
        // Complex numbers have no order, so these two are not pairs for MINLOC, but arrays.
        let double = ["2cplex", "2dblcplex"].map(|name| find(FORTRAN_COMPLEX, name, 2));
        let layouts: FxHashMap<_, _> = single.chain(double).flatten().collect();
        // They take their slots before any derived type can. Moving the map does not move its values.
        layouts.iter().for_each(|(handle, layout)| LAYOUTS.offer(handle.0, layout));
        layouts
    });
    &PREDEFINED
}

/// The predefined datatype for which `MPI_Type_get_name` gives `name`.
pub fn by_name(name: &CStr) -> Option<Datatype> {
    layouts().keys().copied().find(|&handle| {
        let mut found = [0u8; 256];
        // SAFETY: the handle is a datatype, and the buffer is longer than any `MPI_MAX_OBJECT_NAME`.
        unsafe { (library().calls.type_get_name)(handle, found.as_mut_ptr().cast(), &mut 0) };
        CStr::from_bytes_until_nul(&found) == Ok(name)
    })
}

/// Whether `handle` names no datatype.
pub(super) fn is_null(handle: Datatype) -> bool {
    static NULL: LazyLock<Option<Datatype>> = LazyLock::new(|| named("datatype_null"));
    handle.0.is_null() || Some(handle) == *NULL
}

pub(super) fn ops() -> &'static FxHashMap<mpi::Op, Op> {
    static HANDLES: LazyLock<FxHashMap<mpi::Op, Op>> = LazyLock::new(|| {
        let handle = |name| library().object(&format!("ompi_mpi_op_{name}")).map(mpi::Op);
        OPS.iter().filter_map(|&(op, name)| Some((handle(name)?, op))).collect()
    });
    &HANDLES
}
