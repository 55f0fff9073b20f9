//! The same MPI calls from Rust and from C (`from_c.c`), in one process, where they are cheapest: on an
//! allocated window on one host. The target and the index are unknown to both compilers.

use std::{ffi::CString, hint::black_box, mem::transmute_copy};

use rsrdma::{
    Epoch, Lock, Passive, Rank, Result, Universe, Window, WindowBuilder, mpi::traits::*, op::Sum,
};

use crate::{C_LIBRARY, compare, time};

const LEN: usize = 512;
const BURST: usize = 256;
const REPEATS: u64 = 1 << 12;
const ROUNDS: usize = 101;
/// Each case gets several pairs of windows, since where one lies in memory changes its speed a little.
const PLACEMENTS: usize = 5;

type InRust = fn(&mut Window<u64>, Rank, usize, &mut [u64]) -> Result<()>;
type InC = unsafe extern "C" fn(u64, Rank, usize, *mut u64);

macro_rules! cases {
    ($($name:ident),*) => { &[$((stringify!($name), $name)),*] };
}

const CASES: &[(&str, InRust)] = cases![
    put,
    put_slice,
    get,
    accumulate,
    accumulate_4_kib,
    fetch_and_op,
    compare_and_swap,
    rput_and_wait,
    accumulate_in_bursts,
    lock_accumulate_unlock,
    fence_put_fence
];

pub fn run(mpi: &Universe) -> Result<()> {
    let rank = mpi.world().rank();
    for (number, &(name, in_rust)) in CASES.iter().enumerate() {
        let mut results = Vec::new();
        for _ in 0..PLACEMENTS {
            let mut window = WindowBuilder::new(mpi, &mpi.world()).allocate::<u64>(LEN)?;
            if rank == 0 && number == 0 && results.is_empty() {
                println!("Nanoseconds a call, via {}\n", window.path(1).unwrap_or("MPI"));
                println!("| Case | C | Rust | Rust / C |\n|---|---|---|---|");
            }
            results.push(measure(mpi, &mut window, name, in_rust)?);
        }
        results.sort_by(|a, b| a[2].total_cmp(&b[2]));
        if let (0, [c, rust, ratio]) = (rank, results[PLACEMENTS / 2]) {
            println!(
                "| {} | {c:.1} | {rust:.1} | {ratio:.3} |",
                name.replace('_', " ").replace("kib", "KiB")
            );
        }
    }
    Ok(())
}

fn measure(
    mpi: &Universe,
    window: &mut Window<u64>,
    name: &str,
    in_rust: InRust,
) -> Result<[f64; 3]> {
    let (rank, mut buffer) = (window.rank(), vec![1; LEN]);
    let takes_part = rank == 0 || name.contains("fence");
    // SAFETY: these are the functions' types in `from_c.c`.
    let (open, in_c, close): (extern "C" fn(), InC, extern "C" fn(Rank) -> u64) =
        unsafe { (function("open_window"), function(name), function("close_window")) };
    open();
    let result = compare(ROUNDS, |is_rust| {
        let (target, index) = black_box((1 - rank, 0));
        time(REPEATS, || {
            match (takes_part, is_rust) {
                (false, _) => (),
                (true, true) => in_rust(window, target, index, &mut buffer)?,
                // SAFETY: the C window is open, and the buffer is as long as it.
                (true, false) => unsafe { in_c(REPEATS, target, index, buffer.as_mut_ptr()) },
            }
            Ok(())
        })
    })?;
    mpi.world().barrier();
    let sum: u64 = window.local(|part| part.iter().sum())?;
    assert_eq!(sum, close(rank), "Rust and C did different work in {name}");
    Ok(result)
}

/// # Safety
/// `F` must be the type of a pointer to the C function.
unsafe fn function<F>(name: &str) -> F {
    let [library, symbol] = [C_LIBRARY, name].map(|text| CString::new(text).expect("no NUL"));
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_NOW), symbol.as_ptr());
        assert!(!address.is_null(), "{C_LIBRARY} has no {name}");
        transmute_copy(&address)
    }
}

fn passive(
    window: &mut Window<u64>,
    mut body: impl FnMut(&Epoch<u64, Passive>, u64) -> Result<()>,
) -> Result<()> {
    window.lock_all(|epoch| (0..REPEATS).try_for_each(|i| body(epoch, i)))
}

fn put(window: &mut Window<u64>, rank: Rank, index: usize, _: &mut [u64]) -> Result<()> {
    passive(window, |epoch, i| epoch.with_flush(|batch| batch.put(&i, rank, index)))
}

/// Of one element too, but the compiler cannot know that.
fn put_slice(window: &mut Window<u64>, rank: Rank, index: usize, buffer: &mut [u64]) -> Result<()> {
    let slice = &buffer[..1 + index];
    passive(window, |epoch, _| epoch.with_flush(|batch| batch.put(slice, rank, index)))
}

fn get(window: &mut Window<u64>, rank: Rank, index: usize, buffer: &mut [u64]) -> Result<()> {
    passive(window, |epoch, _| epoch.with_flush(|batch| batch.get(&mut buffer[0], rank, index)))
}

fn accumulate(window: &mut Window<u64>, rank: Rank, index: usize, _: &mut [u64]) -> Result<()> {
    passive(window, |epoch, _| epoch.with_flush(|batch| batch.accumulate(&1, rank, index, Sum)))
}

fn accumulate_4_kib(
    window: &mut Window<u64>,
    rank: Rank,
    index: usize,
    buffer: &mut [u64],
) -> Result<()> {
    passive(window, |epoch, _| {
        epoch.with_flush(|batch| batch.accumulate(&*buffer, rank, index, Sum))
    })
}

fn fetch_and_op(window: &mut Window<u64>, rank: Rank, index: usize, _: &mut [u64]) -> Result<()> {
    passive(window, |epoch, _| epoch.fetch_and_op_now(1, rank, index, Sum).map(drop))
}

fn compare_and_swap(
    window: &mut Window<u64>,
    rank: Rank,
    index: usize,
    _: &mut [u64],
) -> Result<()> {
    passive(window, |epoch, i| epoch.compare_and_swap_now(i, i + 1, rank, index).map(drop))
}

fn rput_and_wait(window: &mut Window<u64>, rank: Rank, index: usize, _: &mut [u64]) -> Result<()> {
    passive(window, |epoch, _| epoch.rput(&1, rank, index)?.wait().map(drop))
}

fn accumulate_in_bursts(
    window: &mut Window<u64>,
    rank: Rank,
    index: usize,
    _: &mut [u64],
) -> Result<()> {
    window.lock_all(|epoch| {
        (0..REPEATS as usize / BURST).try_for_each(|_| {
            (0..BURST).try_for_each(|i| epoch.accumulate(&1, rank, index + i, Sum))?;
            epoch.flush(rank)
        })
    })
}

fn lock_accumulate_unlock(
    window: &mut Window<u64>,
    rank: Rank,
    index: usize,
    buffer: &mut [u64],
) -> Result<()> {
    (0..REPEATS).try_for_each(|_| {
        window
            .lock(Lock::Exclusive, &[rank], |epoch| epoch.accumulate(&buffer[0], rank, index, Sum))
    })
}

fn fence_put_fence(
    window: &mut Window<u64>,
    rank: Rank,
    index: usize,
    buffer: &mut [u64],
) -> Result<()> {
    (0..REPEATS).try_for_each(|_| window.fence(|epoch| epoch.put(&buffer[0], rank, index)))
}
