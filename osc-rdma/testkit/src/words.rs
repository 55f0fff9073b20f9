//! Windows of 64-bit words with a safe interface, so that scenarios read like programs.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use osc_rdma::{
    Error, Hints, IndexedCall, Indices, Memory, RowOperation, Target, Window,
    layout::{Buffer, Layout},
    memory::Span,
    reduce::{Element, Op},
};

use crate::{Calls, Group, Rank, Requests};

/// Where a window's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// `Win_create` on `malloc`.
    Private,
    /// `Win_create` on `Alloc_mem`.
    Shareable,
    /// `Win_allocate`.
    Allocated,
    /// `Win_create_dynamic`, with two adjacent regions attached.
    Dynamic,
    /// `Win_allocate_shared`, which needs all ranks on one host.
    Shared,
    /// `Win_create` on device memory. Other ranks may be [`Private`](Self::Private).
    Device,
    /// As [`Dynamic`](Self::Dynamic), which other ranks may be, with regions of device memory.
    DynamicDevice,
}

impl Flavor {
    /// Those that work wherever the ranks are.
    pub const ANYWHERE: [Self; 4] =
        [Self::Private, Self::Shareable, Self::Allocated, Self::Dynamic];
}

/// Words that an operation may be reading or writing.
#[derive(Clone, Debug)]
pub struct Words(Arc<[AtomicU64]>);

impl Words {
    /// Their values now.
    pub fn read(&self) -> Vec<u64> {
        self.0.iter().map(|word| word.load(Relaxed)).collect()
    }

    /// Changes all of them, as a program may once it has its buffer back.
    pub fn scribble(&self) {
        self.0.iter().for_each(|word| word.store(0xdead_dead_dead_dead, Relaxed));
    }

    /// Where they are.
    pub fn span(&self) -> Span {
        Span::new(self.0.as_ptr().cast_mut().cast(), 8 * self.0.len())
    }

    /// As a buffer of 64-bit integers.
    pub fn buffer(&self) -> Buffer<'static> {
        Buffer { base: self.span().start(), count: self.0.len(), layout: Layout::of(Element::U64) }
    }
}

impl Rank {
    /// A copy of `values` that lives as long as the job.
    pub fn words(&self, values: &[u64]) -> Words {
        let words = Words(values.iter().map(|&value| value.into()).collect());
        self.keep(words.clone());
        words
    }

    /// A window of all ranks, with `words` zeroed words here.
    pub fn window(&self, flavor: Flavor, words: usize) -> Result<TestWindow<'_>, Error> {
        self.world().window(flavor, 8 * words, 8, Hints::default())
    }
}

impl<'a> Group<'a> {
    /// A window of this group, with `len` zeroed bytes here. All ranks have it when this returns.
    pub fn window(
        self,
        flavor: Flavor,
        len: usize,
        unit: usize,
        hints: Hints,
    ) -> Result<TestWindow<'a>, Error> {
        let rank = self.process;
        let given = match (flavor, &rank.shared_memory) {
            (Flavor::Allocated | Flavor::Shared, _) => Span::EMPTY,
            (Flavor::Device | Flavor::DynamicDevice, _) => rank.lend(&vec![0; len], true),
            (Flavor::Shareable, Some(shared)) if len > 0 => {
                let allocation = shared.allocate(len, 8).unwrap();
                let span = allocation.span();
                rank.keep(allocation);
                span
            }
            _ => rank.words(&vec![0; len.div_ceil(8)]).span().slice(0, len).unwrap(),
        };
        let (memory, unit) = match flavor {
            Flavor::Private | Flavor::Shareable | Flavor::Device => (Memory::Given(given), unit),
            Flavor::Allocated => (Memory::Allocate { len, align: 8 }, unit),
            Flavor::Shared => (Memory::Shared { len, align: 8, contiguous: true }, unit),
            Flavor::Dynamic | Flavor::DynamicDevice => (Memory::Dynamic, 1),
        };
        // SAFETY: given memory lives as long as the job.
        let window = unsafe { Window::new(&rank.engine, &self, memory, unit, hints) }?;
        let (span, start) = match memory {
            Memory::Dynamic => (given, given.start().expose_provenance()),
            _ => (window.memory(), 0),
        };
        assert_eq!(span.len(), len);
        if len > 0 {
            // SAFETY: the window's own memory, which no peer uses before the gather below.
            unsafe { rank.view(span).start().write_bytes(0, len) };
        }
        if let Memory::Dynamic = memory {
            let halves = [span.slice(0, len / 2), span.slice(len / 2, len - len / 2)];
            for half in halves.into_iter().flatten().filter(|half| !half.is_empty()) {
                // SAFETY: as for given memory.
                unsafe { window.attach(half) }?;
            }
        }
        let gathered = self.gather([start, unit].map(usize::to_ne_bytes).as_flattened());
        let numbers: Vec<_> =
            gathered.as_chunks().0.iter().map(|&n| usize::from_ne_bytes(n)).collect();
        Ok(TestWindow {
            window,
            rank,
            span: rank.view(span),
            places: numbers.as_chunks().0.to_vec(),
        })
    }
}

/// A window whose operations count in words, whatever its flavor.
pub struct TestWindow<'a> {
    window: Window,
    rank: &'a Rank,
    span: Span,
    /// For each rank, the displacement of its first byte and its displacement unit.
    places: Vec<[usize; 2]>,
}

impl Deref for TestWindow<'_> {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.window
    }
}

impl TestWindow<'_> {
    /// Closes it, collectively.
    pub fn free(self) -> Result<(), Error> {
        self.window.close()
    }

    /// This rank's memory, where a test may touch it.
    pub fn span(&self) -> Span {
        self.span
    }

    /// This rank's words.
    pub fn local(&self) -> Vec<u64> {
        let words = self.span.start().cast::<u64>();
        // SAFETY: they lie in the window. Peers may be writing them.
        (0..self.span.len() / 8).map(|index| unsafe { words.add(index).read_volatile() }).collect()
    }

    /// The last displacement at or before a rank's byte `offset`, and the bytes that are left over.
    pub fn displacement(&self, rank: usize, offset: usize) -> (isize, usize) {
        let [start, unit] = self.places[rank];
        ((start + offset / unit) as isize, offset % unit)
    }

    /// `count` words of a rank's window from `index` on.
    pub fn target(&self, rank: usize, index: usize, count: usize) -> Target<'static> {
        let displacement = self.displacement(rank, 8 * index).0;
        Target { rank, displacement, count, layout: Layout::of(Element::U64) }
    }

    /// Starts a put, and returns its origin buffer.
    pub fn write(&self, rank: usize, index: usize, values: &[u64]) -> Result<Words, Error> {
        let origin = self.rank.words(values);
        // SAFETY: here and below, the buffers live as long as the job.
        unsafe { self.put(origin.buffer(), self.target(rank, index, values.len())) }
            .map(|()| origin)
    }

    /// Starts a get, and returns its result buffer.
    pub fn read(&self, rank: usize, index: usize, count: usize) -> Result<Words, Error> {
        let result = self.rank.words(&vec![u64::MAX; count]);
        // SAFETY: see `write`.
        unsafe { self.get(result.buffer(), self.target(rank, index, count)) }.map(|()| result)
    }

    /// As [`read`](Self::read), in the form that never waits.
    pub fn request_read(&self, rank: usize, index: usize, count: usize) -> Result<Words, Error> {
        let (result, target) =
            (self.rank.words(&vec![u64::MAX; count]), self.target(rank, index, count));
        // SAFETY: see `write`.
        unsafe { Requests(self).get(result.buffer(), target) }.map(|()| result)
    }

    /// Starts an accumulate.
    pub fn update(&self, rank: usize, index: usize, op: Op, values: &[u64]) -> Result<(), Error> {
        let target = self.target(rank, index, values.len());
        // SAFETY: see `write`.
        unsafe { self.accumulate(self.rank.words(values).buffer(), target, op) }
    }

    /// Starts a get-accumulate, and returns its result buffer.
    pub fn fetch(&self, rank: usize, index: usize, op: Op, values: &[u64]) -> Result<Words, Error> {
        let [origin, result] = [values, &vec![u64::MAX; values.len()]].map(|v| self.rank.words(v));
        let target = self.target(rank, index, values.len());
        // SAFETY: see `write`.
        unsafe { self.get_accumulate(origin.buffer(), result.buffer(), target, op) }
            .map(|()| result)
    }

    /// Starts a compare-and-swap, and returns its result buffer.
    pub fn swap(&self, rank: usize, index: usize, expected: u64, new: u64) -> Result<Words, Error> {
        let words = [new, expected, u64::MAX].map(|value| self.rank.words(&[value]));
        let [new, expected, result] = words.each_ref().map(|words| words.span().start());
        // SAFETY: see `write`.
        unsafe { self.compare_and_swap(new, expected, result, self.target(rank, index, 1)) }?;
        Ok(words[2].clone())
    }

    /// Starts an indexed call on rows of `width` words, and returns its result array. Each word of its origin is `value`.
    pub fn rows(
        &self,
        operation: RowOperation,
        indices: &[i64],
        width: usize,
        value: u64,
    ) -> Result<Words, Error> {
        let [origin, result] =
            [value, u64::MAX].map(|word| self.rank.words(&vec![word; indices.len() * width]));
        let call = IndexedCall {
            operation,
            origin: origin.span().start(),
            result: result.span().start(),
            count: indices.len(),
            indices: Indices::Global {
                indices: indices.as_ptr().cast(),
                are_narrow: false,
                may_count_back: false,
            },
            width,
            layout: Layout::of(Element::U64),
            on_device: None,
        };
        // SAFETY: see `write`.
        unsafe { self.issue_indexed(call, &mut |_, _, _| ()) }.map(|()| result)
    }

    /// The first of `words`, once the operations on `rank` are complete.
    pub fn flushed(&self, rank: usize, words: Words) -> Result<u64, Error> {
        self.flush(rank).map(|()| words.read()[0])
    }
}
