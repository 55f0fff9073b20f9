//! A window together with the origin's buffer, and the one-sided calls between the two.
//!
//! MPI may touch either until an epoch ends, so both are reached only through raw pointers and are
//! freed after the window. Each call is one MPI call with arguments worked out beforehand.

use std::ffi::{c_int, c_void};

use rsrdma_abi::{self as abi, Aint, Datatype, Win};

use super::datatype::{Described, Element, Op, Shape};
use super::memory::{Exposure, Heap, Memory};
use super::record::Failure;
use crate::gpu::GpuMemory;
use crate::mpi::{WindowCalls, count};
use crate::world::{Group, World};

/// Elements after the shape's extent, which must come through a case unchanged.
const GUARD: usize = 16;

/// Elements that the buffer has at least: the operand, comparand and result of an atomic call.
const SLOTS: usize = 3;

/// A window of `T` on every rank, and a buffer that fills one [`Shape`] of the target's.
pub struct Window<'w, T> {
    pub exposure: Exposure<'w>,
    calls: WindowCalls,
    exclusive: c_int,
    shape: Shape,
    described: Described,
    element: Datatype,
    count: c_int,
    target: c_int,
    displacement: Aint,
    buffer: *mut T,
    _heap: Heap,
    /// What transfers use: the buffer, or its copy on the GPU. Atomic calls use the buffer.
    payload: *mut T,
    on_gpu: Option<GpuMemory>,
}

/// Defines methods that make one synchronisation call, whose last argument is the window.
macro_rules! synchronisation {
    ($this:ident; $($name:ident($($parameter:ident: $type:ty),*) => $call:ident($($argument:expr),*);)*) => {$(
        #[inline]
        pub fn $name(&$this $(, $parameter: $type)*) {
            // SAFETY: the window is open, and the call takes no buffer.
            unsafe { ($this.calls.$call)($($argument,)* $this.exposure.handle) };
        }
    )*};
}

impl<'w, T: Element> Window<'w, T> {
    /// Makes the window and fills it from `exposed`, and the buffer from `local`. Collective.
    pub fn new(
        world: &'w World,
        memory: Memory,
        shape: Shape,
        exposed: impl Fn(usize) -> T,
        local: impl Fn(usize) -> T,
    ) -> Self {
        let exposure = Exposure::new(world, memory, (shape.extent() + GUARD) * size_of::<T>());
        let heap = Heap::new(shape.elements().max(SLOTS) * size_of::<T>());
        let on_gpu = memory.on_gpu(world, shape.elements() * size_of::<T>());
        let window = Self {
            payload: on_gpu.as_ref().map_or(heap.start, |copy| copy.start).cast(),
            on_gpu,
            calls: world.mpi.window_calls,
            exclusive: world.mpi.constants.lock_exclusive,
            shape,
            described: Described::new::<T>(shape),
            element: T::datatype(),
            count: count(shape.elements()),
            target: world.target,
            displacement: exposure.displacement_at(world.target),
            buffer: heap.start.cast(),
            exposure,
            _heap: heap,
        };
        if world.is_origin() {
            (0..shape.elements().max(SLOTS)).for_each(|index| window.store(index, local(index)));
            window.copy_payload(window.payload, window.buffer);
        }
        // SAFETY: `own_elements` gives pointers into the window's memory, under its lock.
        window.own_elements(|index, element| unsafe { element.write_unaligned(exposed(index)) });
        world.barrier();
        window
    }

    /// Visits each element of the window on the target, and none elsewhere.
    fn own_elements(&self, mut visit: impl FnMut(usize, *mut T)) {
        if self.exposure.world.is_target() {
            self.lock();
            let (len, start) = (self.shape.extent() + GUARD, self.exposure.start);
            let mut visit_all = |start: *mut c_void| {
                (0..len).for_each(|index| visit(index, start.cast::<T>().wrapping_add(index)));
            };
            match &self.exposure.on_gpu {
                None => visit_all(start),
                // SAFETY: the window and its copy are equally long.
                Some(gpu) => unsafe {
                    let bytes = len * size_of::<T>();
                    let copy = Heap::new(bytes);
                    gpu.copy(copy.start, start, bytes);
                    visit_all(copy.start);
                    gpu.copy(start, copy.start, bytes);
                },
            }
            self.unlock();
        }
    }

    /// Copies between the buffer and its copy on the GPU, if it has one.
    fn copy_payload(&self, to: *mut T, from: *const T) {
        if let Some(gpu) = &self.on_gpu {
            // SAFETY: both hold the shape's elements.
            unsafe { gpu.copy(to.cast(), from.cast(), self.shape.elements() * size_of::<T>()) };
        }
    }

    /// Whether [`load`](Self::load) shows what a transfer has just fetched.
    pub fn fetches_to_host(&self) -> bool {
        self.on_gpu.is_none()
    }

    /// Checks each element of the target's window. Collective, and outside any epoch.
    pub fn verify_target(&self, expected: impl Fn(usize) -> T) -> Result<(), Failure> {
        self.exposure.world.barrier();
        let mut verdict = Ok(());
        self.own_elements(|index, element| {
            // SAFETY: as in `new`, which initialised the element.
            let found = unsafe { element.read_unaligned() };
            if found != expected(index) && verdict.is_ok() {
                verdict = Err(Failure::mismatch(
                    format_args!("target element {index}"),
                    found,
                    expected(index),
                ));
            }
        });
        self.exposure.world.agree(verdict)
    }

    /// Checks each element of the origin's buffer. Collective, and outside any epoch.
    pub fn verify_origin(&self, expected: impl Fn(usize) -> T) -> Result<(), Failure> {
        let world = self.exposure.world;
        self.copy_payload(self.buffer, self.payload);
        let len = if world.is_origin() { self.shape.elements() } else { 0 };
        world.agree((0..len).find(|&index| self.load(index) != expected(index)).map_or(
            Ok(()),
            |index| {
                Err(Failure::mismatch(
                    format_args!("fetched element {index}"),
                    self.load(index),
                    expected(index),
                ))
            },
        ))
    }

    #[inline]
    fn slot(&self, index: usize) -> *mut c_void {
        assert!(index < SLOTS || index < self.count as usize);
        self.buffer.wrapping_add(index).cast()
    }

    /// Reads an element of the origin's buffer.
    #[inline]
    pub fn load(&self, index: usize) -> T {
        assert!(self.exposure.world.is_origin(), "only the origin's buffer is initialised");
        // SAFETY: in bounds, aligned, and initialised by `new`.
        unsafe { self.slot(index).cast::<T>().read() }
    }

    /// Writes an element of the origin's buffer.
    #[inline]
    pub fn store(&self, index: usize, value: T) {
        // SAFETY: in bounds and aligned.
        unsafe { self.slot(index).cast::<T>().write(value) }
    }

    #[inline]
    pub fn put(&self) {
        let Self { count, element, target, displacement, described: ref to, .. } = *self;
        // SAFETY: the buffer holds `count` elements and outlives the window.
        unsafe {
            (self.calls.put)(
                self.payload.cast(),
                count,
                element,
                target,
                displacement,
                to.count,
                to.datatype,
                self.handle(),
            )
        };
    }

    #[inline]
    pub fn get(&self) {
        let Self { count, element, target, displacement, described: ref from, .. } = *self;
        // SAFETY: as in `put`.
        unsafe {
            (self.calls.get)(
                self.payload.cast(),
                count,
                element,
                target,
                displacement,
                from.count,
                from.datatype,
                self.handle(),
            )
        };
    }

    #[inline]
    pub fn accumulate(&self, op: abi::Op) {
        let Self { count, element, target, displacement, described: ref to, .. } = *self;
        let window = self.handle();
        // SAFETY: as in `put`.
        unsafe {
            (self.calls.accumulate)(
                self.payload.cast(),
                count,
                element,
                target,
                displacement,
                to.count,
                to.datatype,
                op,
                window,
            )
        };
    }

    /// Accumulates the buffer's element `index` into the window's.
    #[inline]
    pub fn accumulate_one(&self, index: usize, op: abi::Op) {
        let Self { element, target, .. } = *self;
        let displacement = self.displacement + (index * size_of::<T>()) as Aint;
        assert!(index < self.count as usize);
        // SAFETY: the buffer has the element, and the window is no shorter than the buffer.
        unsafe {
            (self.calls.accumulate)(
                self.payload.wrapping_add(index).cast(),
                1,
                element,
                target,
                displacement,
                1,
                element,
                op,
                self.handle(),
            )
        };
    }

    /// Returns the call that reads the shape by `MPI_Get_accumulate` with `MPI_NO_OP`.
    pub fn atomic_reader(&self) -> impl Fn() {
        let Self { count, element, target, displacement, described: ref from, .. } = *self;
        let (buffer, op, window) = (self.payload.cast(), Op::Keep.handle(), self.handle());
        let (unused, n, datatype) = (std::ptr::null(), from.count, from.datatype);
        let get_accumulate = self.calls.get_accumulate;
        move || {
            // SAFETY: as in `put`; MPI_NO_OP ignores the origin's three arguments.
            unsafe {
                get_accumulate(
                    unused,
                    0,
                    element,
                    buffer,
                    count,
                    element,
                    target,
                    displacement,
                    n,
                    datatype,
                    op,
                    window,
                )
            };
        }
    }

    /// `MPI_Fetch_and_op` on the first element, and the flush that delivers its old value.
    #[inline]
    pub fn fetch_and_op(&self, operand: T, op: abi::Op) -> T {
        let Self { element, target, displacement, .. } = *self;
        self.store(0, operand);
        // SAFETY: the buffer has both slots.
        unsafe {
            (self.calls.fetch_and_op)(
                self.slot(0),
                self.slot(1),
                element,
                target,
                displacement,
                op,
                self.handle(),
            )
        };
        self.flush();
        self.load(1)
    }

    /// `MPI_Compare_and_swap` on the first element, and the flush that delivers its old value.
    #[inline]
    pub fn compare_and_swap(&self, expected: T, new: T) -> T {
        let Self { element, target, displacement, .. } = *self;
        self.store(0, new);
        self.store(1, expected);
        let [new, expected, old] = [0, 1, 2].map(|index| self.slot(index));
        // SAFETY: the buffer has all three slots.
        unsafe {
            (self.calls.compare_and_swap)(
                new,
                expected,
                old,
                element,
                target,
                displacement,
                self.handle(),
            )
        };
        self.flush();
        self.load(2)
    }

    #[inline]
    fn handle(&self) -> Win {
        self.exposure.handle
    }

    synchronisation! { self;
        lock() => lock(self.exclusive, self.target, 0);
        unlock() => unlock(self.target);
        lock_all() => lock_all(0);
        unlock_all() => unlock_all();
        flush() => flush(self.target);
        flush_local() => flush_local(self.target);
        flush_all() => flush_all();
        flush_local_all() => flush_local_all();
        fence() => fence(0);
        last_fence() => fence(self.exposure.world.mpi.constants.mode_nosucceed);
        post(origins: &Group) => post(origins.0, 0);
        start(targets: &Group) => start(targets.0, 0);
        complete() => complete();
        wait() => wait();
    }
}
