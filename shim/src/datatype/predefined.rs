//! The predefined datatypes and operations.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::{LazyLock, OnceLock},
};

use osc_rdma::{
    layout::{Layout, LayoutError},
    reduce::{
        Element::{self, *},
        Op,
    },
};
use rsrdma_abi::{self as mpi, Datatype};
use rustc_hash::FxHashMap;

use super::error::{DatatypeError, check};
use crate::{
    face::{face, library},
    handle_cache::HandleCache,
};

/// The layouts of the predefined types that have been used, and of those that are remembered.
pub(super) static LAYOUTS: HandleCache<Layout> = HandleCache::new();

/// Elements of one meaning. A type is the one of its size, which depends on how the library was built.
pub(super) type Family = &'static [Element];

pub(super) const SIGNED: Family = &[I8, I16, I32, I64, I128];
const UNSIGNED: Family = &[U8, U16, U32, U64, U128];
pub(super) const C_REAL: Family = &[F16, F32, F64, LongDouble];
pub(super) const C_COMPLEX: Family = &[ComplexF16, ComplexF32, ComplexF64, ComplexLongDouble];
const LOGICAL: Family = &[Logical8, Logical16, Logical32, Logical64, Logical128];
const FORTRAN_COMPLEX: Family = &[ComplexF16, ComplexF32, ComplexF64, ComplexF128];

/// The types of each family, by their names after `MPI`.
///
/// MPI has no arithmetic on characters, but programs count on the one that the libraries give them.
#[rustfmt::skip]
const FAMILIES: &[(Family, &str)] = &[
    (SIGNED, "_SIGNED_CHAR _SHORT _INT _LONG _LONG_LONG_INT _INT8_T _INT16_T _INT32_T _INT64_T _AINT _OFFSET _COUNT"),
    (SIGNED, "_INTEGER _INTEGER1 _INTEGER2 _INTEGER4 _INTEGER8 _INTEGER16"),
    (UNSIGNED, "_UNSIGNED_CHAR _UNSIGNED_SHORT _UNSIGNED _UNSIGNED_LONG _UNSIGNED_LONG_LONG _CHARACTER"),
    (UNSIGNED, "_UINT8_T _UINT16_T _UINT32_T _UINT64_T"),
    (if c_char::MIN == 0 { UNSIGNED } else { SIGNED }, "_CHAR"),
    (if libc::wchar_t::MIN == 0 { UNSIGNED } else { SIGNED }, "_WCHAR"),
    (C_REAL, "X_C_FLOAT16 _FLOAT _DOUBLE _LONG_DOUBLE"),
    (&[BF16], "X_BFLOAT16 X_C_BF16"),
    (&[F16, F32, F64, F128], "_REAL _DOUBLE_PRECISION _REAL2 _REAL4 _REAL8 _REAL16"),
    (C_COMPLEX, "X_C_SHORT_FLOAT_COMPLEX _C_COMPLEX _C_FLOAT_COMPLEX _C_DOUBLE_COMPLEX _C_LONG_DOUBLE_COMPLEX"),
    (C_COMPLEX, "X_CXX_SHORT_FLOAT_COMPLEX _CXX_FLOAT_COMPLEX _CXX_DOUBLE_COMPLEX _CXX_LONG_DOUBLE_COMPLEX _LDBLCPLEX"),
    (FORTRAN_COMPLEX, "_COMPLEX _DOUBLE_COMPLEX _COMPLEX4 _COMPLEX8 _COMPLEX16 _COMPLEX32"),
    (LOGICAL, "_C_BOOL _CXX_BOOL _LOGICAL _LOGICAL1 _LOGICAL2 _LOGICAL4 _LOGICAL8 _LOGICAL16"),
    (&[Byte], "_BYTE _PACKED"),
    (&[PairI16I32, PairI32I32, PairI64I32], "_SHORT_INT _2INT _LONG_INT"),
    (&[PairF32I32, PairF64I32, PairLongDoubleI32], "_FLOAT_INT _DOUBLE_INT _LONG_DOUBLE_INT"),
    (&[PairI32I32, PairI64I64], "_2INTEGER"),
    (&[PairF32F32, PairF64F64], "_2REAL _2DOUBLE_PRECISION"),
];

/// Complex numbers have no order, so these are not pairs for MINLOC, but arrays of two.
const TWO_COMPLEX: &str = "_2COMPLEX _2DOUBLE_COMPLEX";

/// These take their slots in the cache before any derived type can.
const COMMON: &str = "_BYTE _CHAR _INT _LONG _FLOAT _DOUBLE _INT64_T _UINT64_T";

const OPS: [(Op, &str); Op::ALL.len()] = [
    (Op::Sum, "_SUM"),
    (Op::Prod, "_PROD"),
    (Op::Min, "_MIN"),
    (Op::Max, "_MAX"),
    (Op::LogicalAnd, "_LAND"),
    (Op::LogicalOr, "_LOR"),
    (Op::LogicalXor, "_LXOR"),
    (Op::BitAnd, "_BAND"),
    (Op::BitOr, "_BOR"),
    (Op::BitXor, "_BXOR"),
    (Op::MinLoc, "_MINLOC"),
    (Op::MaxLoc, "_MAXLOC"),
    (Op::Replace, "_REPLACE"),
    (Op::NoOp, "_NO_OP"),
];

/// The handles that the program may know a predefined object by: the library's own comes first.
fn handles(name: &str) -> impl Iterator<Item = usize> {
    let (name, translated) = (format!("MPI{name}"), face().translated_abi());
    let own = library().handle(&name);
    own.into_iter().chain(own.and(translated).and_then(|abi| abi.constant_handle(&name)))
}

pub(super) fn named(name: &str) -> Option<Datatype> {
    handles(name).next().map(Datatype)
}

/// # Safety
/// `handle` must be a live datatype.
pub(super) unsafe fn size(handle: Datatype) -> Result<usize, DatatypeError> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    check(unsafe { (library().calls.type_size_x)(handle, &mut size) })?;
    usize::try_from(size).map_err(|_| LayoutError::Overflow.into())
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
    ptr::eq(old, layout(named("_UINT16_T")?)?).then(|| Layout::of(element).clone())
}

pub(super) struct Predefined {
    /// The library's own handle.
    handle: Datatype,
    family: Family,
    members: usize,
    /// It is found at first use, since asking the size of a type that the library lacks ends the job.
    layout: OnceLock<Option<Layout>>,
}

impl Predefined {
    fn layout(&self, known_as: Datatype) -> Option<&Layout> {
        let find = || {
            // SAFETY: the handle is that of a predefined datatype.
            let one = member(self.family, unsafe { size(self.handle) }.ok()? / self.members)?;
            if self.members == 1 { Some(one) } else { one.array(self.members).ok() }
        };
        self.layout.get_or_init(find).as_ref().inspect(|layout| LAYOUTS.offer(known_as.0, layout))
    }
}

pub(super) fn all() -> &'static FxHashMap<Datatype, Predefined> {
    static ALL: LazyLock<FxHashMap<Datatype, Predefined>> = LazyLock::new(|| {
        let single = FAMILIES.iter().map(|&(family, names)| (family, names, 1));
        let mut all = FxHashMap::default();
        for (family, names, members) in single.chain([(FORTRAN_COMPLEX, TWO_COMPLEX, 2)]) {
            for (name, handle) in names.split(' ').filter_map(|name| Some((name, named(name)?))) {
                let entry = || Predefined { handle, family, members, layout: OnceLock::new() };
                all.extend(handles(name).map(|known_as| (Datatype(known_as), entry())));
            }
        }
        // Moving the map does not move its values.
        for handle in COMMON.split(' ').flat_map(handles).map(Datatype) {
            all[&handle].layout(handle);
        }
        all
    });
    &ALL
}

pub(super) fn is_predefined(handle: Datatype) -> bool {
    all().contains_key(&handle)
}

/// The layout of a predefined datatype that has data in this library.
pub(super) fn layout(handle: Datatype) -> Option<&'static Layout> {
    all().get(&handle)?.layout(handle)
}

/// The layout of a named type whose handle differs among the libraries of one ABI, as that of `MPIX_BFLOAT16` does.
///
/// # Safety
/// `handle` must be a datatype, of `size` bytes.
pub(super) unsafe fn by_its_name(handle: Datatype, size: usize) -> Option<Layout> {
    let mut name = [0_u8; 256];
    // SAFETY: the caller's promise, and no ABI has longer names.
    unsafe { (library().calls.type_get_name)(handle, name.as_mut_ptr().cast(), &mut 0) };
    let name = CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.strip_prefix("MPI")?;
    let (family, _) =
        FAMILIES.iter().find(|(_, names)| names.split(' ').any(|known| known == name))?;
    member(family, size)
}

/// Whether `handle` names no datatype.
pub(super) fn is_null(handle: Datatype) -> bool {
    static NULLS: LazyLock<Vec<usize>> = LazyLock::new(|| handles("_DATATYPE_NULL").collect());
    handle == Datatype::UNSET || NULLS.contains(&handle.0)
}

pub(super) fn ops() -> &'static FxHashMap<mpi::Op, Op> {
    static HANDLES: LazyLock<FxHashMap<mpi::Op, Op>> = LazyLock::new(|| {
        let known_as = |&(op, name)| handles(name).map(move |handle| (mpi::Op(handle), op));
        OPS.iter().flat_map(known_as).collect()
    });
    &HANDLES
}
