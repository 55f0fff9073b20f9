//! Checks compiled layouts against the system's MPI, which this process loads as a singleton.

use std::{
    ffi::{c_int, c_void},
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

use osc_rdma::{
    layout::Layout,
    reduce::{Element, Op},
};
use osc_testkit::Watchdog;
use proptest::{collection::vec, prelude::*};

use rsrdma_abi::{self as mpi, Datatype, Library};

use super::{contents, error::DatatypeError, predefined, remembered, *};
use crate::face::{self, Face, constants, library};

#[path = "../../tests/singleton/mod.rs"]
mod singleton;

/// The type with this name after `MPI_`.
fn named(name: &str) -> Option<Datatype> {
    predefined::named(&format!("_{}", name.to_uppercase()))
}

/// A face with no shortcut.
struct Plain;

#[rustfmt::skip]
impl Face for Plain {
    fn progress(&self) {}
    fn start_polling(&self) -> bool { false }
    fn stop_polling(&self) {}
    fn polls_in_every_wait(&self) -> bool { false }
    fn is_threaded(&self) -> bool { true }
    fn is_finalizing(&self) -> bool { false }
    fn watch_pages(&self) -> bool { false }
}

/// Calls an MPI function that takes integers and pointers, and expects success.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each use passes what the function's C declaration asks for.
        let code: c_int = unsafe {
            let function: unsafe extern "C" fn($(call!(@type $argument)),*) -> c_int =
                library().symbols.function(stringify!($name)).unwrap();
            function($($argument),*)
        };
        assert_eq!(code, mpi::SUCCESS, stringify!($name));
    }};
    (@type $argument:expr) => { _ };
}

macro_rules! construct {
    ($name:ident($($argument:expr),*)) => {{
        let mut made = Datatype::UNSET;
        call!($name($($argument,)* &raw mut made));
        made
    }};
}

/// Starts MPI, and keeps other tests from reusing the addresses of this one's types.
fn start() -> (MutexGuard<'static, ()>, Watchdog) {
    static STARTED: Once = Once::new();
    static TURN: Mutex<()> = Mutex::new(());
    let turn = (TURN.lock().unwrap_or_else(PoisonError::into_inner), Watchdog::start());
    STARTED.call_once(|| {
        singleton::load();
        face::set(Box::leak(Box::new(Library::find().unwrap())), &Plain);
        let (none, multiple, mut provided) = (std::ptr::null_mut::<c_void>(), 3, 0);
        call!(PMPI_Init_thread(none, none, multiple, &raw mut provided));
    });
    turn
}

fn compiled(handle: Datatype) -> Layout {
    // SAFETY: the tests pass live types, and the layout is cloned.
    unsafe { layout(handle, &Uncached::default()).unwrap().clone() }
}

/// Uses a type until it is remembered, which is when its layout stays the same.
fn remember(handle: Datatype) -> u64 {
    let mut ids = (0..1000).map(|_| compiled(handle).id());
    let mut last = None;
    ids.find(|&id| last.replace(id) == Some(id)).expect("a type in use is remembered")
}

fn free(mut handle: Datatype) {
    call!(PMPI_Type_free(&raw mut handle));
}

/// Asserts that `count` instances gather the same bytes as `MPI_Pack` does.
fn assert_packs_as_mpi_does(mut handle: Datatype, count: usize) {
    call!(PMPI_Type_commit(&raw mut handle));
    remember(handle);
    let layout = compiled(handle);
    let all = layout.footprint(count).unwrap();
    let byte = |offset: isize| (offset.wrapping_mul(0x9e37_79b9) >> 16) as u8;
    let memory: Vec<u8> = (all.low..all.high).map(byte).collect();
    let runs = layout.blocks(count, 0, all.len);
    let ours: Vec<u8> = runs.flat_map(|(at, len)| at..at + len as isize).map(byte).collect();

    let (mut theirs, mut position) = (vec![0u8; all.len + 1], 0 as c_int);
    let (to, room) = (theirs.as_mut_ptr(), theirs.len() as c_int);
    let comm = library().handles.comm_self;
    // One instance at a time: the library's own handling of arrays of padded records is not reliable.
    for instance in 0..count as isize {
        let from = memory.as_ptr().wrapping_offset(instance * layout.extent() - all.low);
        call!(PMPI_Pack(from, 1 as c_int, handle, to, room, &raw mut position, comm));
    }
    assert_eq!(ours, theirs[..position as usize]);
}

/// A tree of constructors.
#[derive(Clone, Debug)]
enum Recipe {
    Named(&'static str),
    Dup(Box<Self>),
    Contiguous(c_int, Box<Self>),
    Resized(isize, isize, Box<Self>),
    /// Here and below, the flag says whether strides and offsets are in bytes.
    Vector(bool, c_int, c_int, c_int, Box<Self>),
    Indexed(bool, Vec<(c_int, c_int)>, Box<Self>),
    IndexedBlock(bool, c_int, Vec<c_int>, Box<Self>),
    Struct(Vec<(c_int, isize, Self)>),
    /// For each dimension, the indices before, in and after the subarray.
    Subarray(Vec<[c_int; 3]>, c_int, Box<Self>),
    /// For each dimension: size, distribution, argument (0 for the default) and processes.
    Darray(c_int, Vec<[c_int; 4]>, c_int, Box<Self>),
}

fn recipes() -> impl Strategy<Value = Recipe> {
    // No long double: the library does not always pack its six unused bytes.
    let names = ["char", "int", "double", "short_int", "double_int", "c_double_complex"];
    proptest::sample::select(names.to_vec()).prop_map(Recipe::Named).prop_recursive(
        3,
        8,
        3,
        |inner| {
            let old = || inner.clone().prop_map(Box::new);
            let bytes = any::<bool>;
            // The library takes a stride of -1 bytes for "the extent".
            let strides = (-9..9).prop_map(|stride| 2 * stride);
            prop_oneof![
                old().prop_map(Recipe::Dup),
                (0..4, old()).prop_map(|(n, old)| Recipe::Contiguous(n, old)),
                (-9..9isize, 2..40isize, old())
                    .prop_map(|(lb, n, old)| Recipe::Resized(lb, n, old)),
                (bytes(), 0..4, 0..3, strides, old())
                    .prop_map(|(h, n, l, s, o)| Recipe::Vector(h, n, l, s, o)),
                (bytes(), vec((0..3, -20..20), 0..4), old())
                    .prop_map(|(h, b, o)| Recipe::Indexed(h, b, o)),
                (bytes(), 1..3, vec(-20..20, 1..4), old())
                    .prop_map(|(h, l, b, o)| Recipe::IndexedBlock(h, l, b, o)),
                vec((0..3, -50..50isize, inner.clone()), 0..4).prop_map(Recipe::Struct),
                (vec([0..3, 1..3, 0..2], 1..4), 0..2, old())
                    .prop_map(|(d, r, o)| Recipe::Subarray(d, r, o)),
                (0..27, vec([1..9, 0..3, 0..3, 1..4], 1..3), 0..2, old())
                    .prop_map(|(rank, d, order, old)| Recipe::Darray(rank, d, order, old)),
            ]
        },
    )
}

impl Recipe {
    /// Builds the type, and notes every derived one in `made`.
    fn build(&self, made: &mut Vec<Datatype>) -> Datatype {
        fn column<R, T>(rows: &[R], cell: impl FnMut(&R) -> T) -> Vec<T> {
            rows.iter().map(cell).collect()
        }
        let handle = match self {
            Self::Named(name) => return named(name).unwrap(),
            Self::Dup(old) => construct!(PMPI_Type_dup(old.build(made))),
            Self::Contiguous(n, old) => construct!(PMPI_Type_contiguous(*n, old.build(made))),
            Self::Resized(lb, n, old) => {
                construct!(PMPI_Type_create_resized(old.build(made), *lb, *n))
            }
            Self::Vector(false, n, len, stride, old) => {
                construct!(PMPI_Type_vector(*n, *len, *stride, old.build(made)))
            }
            Self::Vector(true, n, len, stride, old) => {
                construct!(PMPI_Type_create_hvector(*n, *len, *stride as isize, old.build(made)))
            }
            Self::Indexed(bytes, blocks, old) => {
                let (n, lens, old) =
                    (blocks.len() as c_int, column(blocks, |b| b.0), old.build(made));
                let (items, offsets) = (column(blocks, |b| b.1), column(blocks, |b| b.1 as isize));
                match bytes {
                    false => construct!(PMPI_Type_indexed(n, lens.as_ptr(), items.as_ptr(), old)),
                    true => construct!(PMPI_Type_create_hindexed(
                        n,
                        lens.as_ptr(),
                        offsets.as_ptr(),
                        old
                    )),
                }
            }
            Self::IndexedBlock(bytes, len, items, old) => {
                let (n, offsets, old) =
                    (items.len() as c_int, column(items, |&i| i as isize), old.build(made));
                match bytes {
                    false => {
                        construct!(PMPI_Type_create_indexed_block(n, *len, items.as_ptr(), old))
                    }
                    true => {
                        construct!(PMPI_Type_create_hindexed_block(n, *len, offsets.as_ptr(), old))
                    }
                }
            }
            Self::Struct(fields) => {
                let (lens, offsets) = (column(fields, |f| f.0), column(fields, |f| f.1));
                let (n, types) = (fields.len() as c_int, column(fields, |f| f.2.build(made)));
                construct!(PMPI_Type_create_struct(
                    n,
                    lens.as_ptr(),
                    offsets.as_ptr(),
                    types.as_ptr()
                ))
            }
            Self::Subarray(rows, order, old) => {
                let sizes = column(rows, |row| row.iter().sum::<c_int>());
                let (starts, lens) = (column(rows, |row| row[0]), column(rows, |row| row[1]));
                let [sizes, lens, starts] = [&sizes, &lens, &starts].map(|array| array.as_ptr());
                let n = rows.len() as c_int;
                construct!(PMPI_Type_create_subarray(
                    n,
                    sizes,
                    lens,
                    starts,
                    *order,
                    old.build(made)
                ))
            }
            Self::Darray(rank, rows, order, old) => {
                let arguments =
                    column(rows, |&[size, distribution, argument, width]| match argument {
                        0 => constants().distribute_dflt_darg,
                        _ if distribution == constants().distribute_block => {
                            size / width + argument
                        }
                        _ => argument,
                    });
                let widths = column(rows, |row| row[3]);
                let (sizes, kinds) = (column(rows, |row| row[0]), column(rows, |row| row[1]));
                let (n, all, old) =
                    (rows.len() as c_int, widths.iter().product::<c_int>(), old.build(made));
                let [s, k, a, w] =
                    [&sizes, &kinds, &arguments, &widths].map(|array| array.as_ptr());
                // The library refuses to distribute a type without data.
                let old = if compiled(old).size() == 0 { named("int").unwrap() } else { old };
                construct!(PMPI_Type_create_darray(all, rank % all, n, s, k, a, w, *order, old))
            }
        };
        made.push(handle);
        handle
    }
}

proptest! {
    /// Freed types hand their addresses on, so this also shows that none is remembered for too long.
    #[test]
    fn every_constructor_gives_the_type_map_that_mpi_has(recipe in recipes()) {
        let _turn = start();
        let mut made = Vec::new();
        assert_packs_as_mpi_does(recipe.build(&mut made), 2);
        made.into_iter().for_each(free);
    }
}

#[test]
fn predefined_types_have_their_elements_and_extents() {
    let _turn = start();
    let with_layout = |&handle| Some((handle, predefined::layout(handle)?));
    for (handle, layout) in predefined::all().keys().filter_map(with_layout) {
        // SAFETY: a predefined type.
        assert_eq!(unsafe { contents::extent(handle) }, Ok(layout.extent()), "{layout:?}");
        assert_packs_as_mpi_does(handle, 3);
    }
    let element = |handle| compiled(handle).element().unwrap();
    assert_eq!(element(named("unsigned_long").unwrap()), Element::U64);
    assert_eq!(element(named("long_double").unwrap()), Element::LongDouble);
    assert_eq!(element(named("logical").unwrap()), Element::Logical32);
    assert_eq!(element(named("2double_precision").unwrap()), Element::PairF64F64);
    assert_eq!(element(construct!(PMPI_Type_create_f90_integer(12))), Element::I64);
    assert_eq!(element(construct!(PMPI_Type_create_f90_complex(6, 30))), Element::ComplexF32);
    let real = construct!(PMPI_Type_create_f90_real(12, 100));
    assert_eq!(element(construct!(PMPI_Type_contiguous(3, real))), Element::F64);
    let (null, uncached) = (named("datatype_null").unwrap(), Uncached::default());
    // SAFETY: the null handle is allowed.
    assert_eq!(unsafe { layout(null, &uncached) }.err(), Some(DatatypeError::Null));
}

#[test]
fn operations_are_known_by_their_handles() {
    let _turn = start();
    let handle = |name| mpi::Op(library().handle(name).unwrap());
    assert_eq!(predefined::ops().len(), Op::ALL.len());
    for _cold_then_cached in 0..2 {
        assert_eq!(op(handle("MPI_BAND")), Some(Op::BitAnd));
        assert_eq!(op(handle("MPI_NO_OP")), Some(Op::NoOp));
        assert_eq!(op(handle("MPI_OP_NULL")), None);
    }
}

#[test]
fn threads_share_one_layout_for_each_of_more_types_than_the_cache_holds() {
    let _turn = start();
    let (int, before) = (named("int").unwrap(), remembered::count());
    let types: Vec<_> =
        (1..3000).map(|n: c_int| construct!(PMPI_Type_vector(n, 1, 2, int))).collect();
    let ids = || types.iter().map(|&handle| remember(handle)).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let other = scope.spawn(ids);
        assert_eq!(ids(), other.join().unwrap());
    });
    assert!(types.iter().zip(1..).all(|(&handle, n)| compiled(handle).size() == 4 * n));
    types.into_iter().for_each(free);
    assert_eq!(remembered::count(), before);
}

#[test]
fn few_of_the_small_types_that_are_used_once_are_remembered() {
    let _turn = start();
    let (int, before) = (named("int").unwrap(), remembered::count());
    let mut remembered = 0;
    for stride in 2..1002 {
        let handle = construct!(PMPI_Type_vector(2, 1, stride as c_int, int));
        assert_eq!(compiled(handle).footprint(1).unwrap().high, 4 * stride + 4);
        remembered += remembered::count() - before;
        free(handle);
    }
    assert!(remembered < 100, "{remembered}");
}

#[test]
fn types_are_still_forgotten_after_all_others_were() {
    let _turn = start();
    forget_all();
    let int = named("int").unwrap();
    for round in 2..6 {
        let handles = [round, 2 * round].map(|n: c_int| construct!(PMPI_Type_vector(n, 1, 2, int)));
        assert_ne!(remember(handles[0]), remember(handles[1]));
        assert_eq!((compiled(handles[0]).size(), remembered::count()), (4 * round as usize, 2));
        handles.into_iter().for_each(free);
        assert_eq!(remembered::count(), 0);
    }
}

#[test]
#[ignore = "needs large counts"]
fn large_count_constructors_give_the_type_map_that_mpi_has() {
    let _turn = start();
    let (old, char) = (named("double_int").unwrap(), named("char").unwrap());
    let (lens, items, bytes) = ([2i64, 1], [7i64, -3], [100i64, -40]);
    let (sizes, kinds) = ([9i64, 5], [constants().distribute_cyclic, constants().distribute_block]);
    let (arguments, widths, types) = ([2, constants().distribute_dflt_darg], [2, 2], [old, char]);
    let [lens, items, bytes, sizes] = [&lens, &items, &bytes, &sizes].map(|array| array.as_ptr());
    let [kinds, arguments, widths] = [&kinds, &arguments, &widths].map(|array| array.as_ptr());
    let made = [
        construct!(PMPI_Type_contiguous_c(3i64, old)),
        construct!(PMPI_Type_vector_c(3i64, 2i64, -4i64, old)),
        construct!(PMPI_Type_create_hvector_c(3i64, 2i64, 50i64, old)),
        construct!(PMPI_Type_indexed_c(2i64, lens, items, old)),
        construct!(PMPI_Type_create_hindexed_c(2i64, lens, bytes, old)),
        construct!(PMPI_Type_create_indexed_block_c(2i64, 3i64, items, old)),
        construct!(PMPI_Type_create_hindexed_block_c(2i64, 3i64, bytes, old)),
        construct!(PMPI_Type_create_struct_c(2i64, lens, bytes, types.as_ptr())),
        construct!(PMPI_Type_create_resized_c(old, -8i64, 40i64)),
        construct!(PMPI_Type_create_subarray_c(2, sizes, lens, lens, constants().order_c, old)),
        construct!(PMPI_Type_create_darray_c(4, 1, 2, sizes, kinds, arguments, widths, 1, old)),
    ];
    made.into_iter().for_each(|handle| assert_packs_as_mpi_does(handle, 2));
    let huge = compiled(construct!(PMPI_Type_vector_c(5i64 << 30, 1i64, 2i64, char)));
    assert_eq!(huge.footprint(1).map(|all| (all.len, all.high)), Some((5 << 30, (10 << 30) - 1)));
}
