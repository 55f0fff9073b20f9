//! Finds the memory behind a range of a packed stream.
//!
//! A walk pushes a whole range through a [`Visitor`], which gets the innermost loops to itself. A seek
//! finds the [`Strip`] at one position, for those who must pull. Offsets wrap on the way down a nest:
//! only their sums are bounded, by the footprint.

use super::{
    Layout,
    shape::{Kind, Nest, Shape},
};

/// So few blocks, as a record has, do not repay a visitor's choice of a loop.
const FEW_BLOCKS: usize = 4;

/// `count` blocks of `len` bytes, `stride` bytes apart.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Strip {
    pub offset: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

/// Blocks of `len` bytes at `base` plus each of `offsets`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct BlockList<'a> {
    pub base: isize,
    pub offsets: &'a [isize],
    pub len: usize,
}

/// Receives non-empty blocks in stream order. `done` counts the bytes of the walk before them.
pub(crate) trait Visitor {
    fn block(&mut self, offset: isize, len: usize, done: usize);

    #[inline]
    fn strip(&mut self, strip: Strip, done: usize) {
        for index in 0..strip.count {
            self.block(
                step(strip.offset, index, strip.stride),
                strip.len,
                done + index * strip.len,
            );
        }
    }

    /// Blocks of `len` bytes at `base` plus each of `offsets`.
    #[inline]
    fn indexed(&mut self, base: isize, offsets: &[isize], len: usize, done: usize) {
        for (index, &offset) in offsets.iter().enumerate() {
            self.block(base.wrapping_add(offset), len, done + index * len);
        }
    }
}

#[inline]
fn step(offset: isize, index: usize, stride: isize) -> isize {
    offset.wrapping_add(stride.wrapping_mul(index as isize))
}

/// The bytes `skip..skip + len` of a shape's stream, which follow `done` others in the walk.
#[derive(Clone, Copy)]
struct Range {
    skip: usize,
    len: usize,
    done: usize,
}

impl Range {
    /// Cuts it into items of `size` bytes, and passes on the index of the first with each of: the end
    /// of an item, some whole items, the start of an item.
    #[inline]
    fn split(self, size: usize, mut visit: impl FnMut(usize, Items)) {
        let Self { skip, mut len, mut done } = self;
        let (mut index, skip) = (skip / size, skip % size);
        if skip > 0 {
            let head = len.min(size - skip);
            visit(index, Items::Partial(Self { skip, len: head, done }));
            (index, len, done) = (index + 1, len - head, done + head);
        }
        let (count, tail) = (len / size, len % size);
        if count > 0 {
            visit(index, Items::Whole { count, done });
        }
        if tail > 0 {
            visit(
                index + count,
                Items::Partial(Self { skip: 0, len: tail, done: done + len - tail }),
            );
        }
    }
}

enum Items {
    Partial(Range),
    Whole { count: usize, done: usize },
}

impl Shape {
    #[inline(always)]
    fn walk_whole(&self, base: isize, done: usize, visitor: &mut impl Visitor) {
        match self {
            Self::Run(len) => visitor.block(base, *len, done),
            Self::Nest(nest) => nest.walk_many(base, 1, 0, done, visitor),
        }
    }

    /// Walks `count` whole instances.
    fn walk_many(
        &self,
        base: isize,
        count: usize,
        stride: isize,
        done: usize,
        visitor: &mut impl Visitor,
    ) {
        match self {
            &Self::Run(len) => visitor.strip(Strip { offset: base, len, count, stride }, done),
            Self::Nest(nest) => nest.walk_many(base, count, stride, done, visitor),
        }
    }

    /// Walks a range of the stream of instances that are `stride` bytes apart.
    fn walk_loop(&self, base: isize, stride: isize, range: Range, visitor: &mut impl Visitor) {
        range.split(self.size(), |index, items| {
            let base = step(base, index, stride);
            match items {
                Items::Partial(range) => self.walk_partial(base, range, visitor),
                Items::Whole { count, done } => self.walk_many(base, count, stride, done, visitor),
            }
        });
    }

    fn walk_partial(&self, base: isize, mut range: Range, visitor: &mut impl Visitor) {
        match self.kind() {
            None => visitor.block(base.wrapping_add_unsigned(range.skip), range.len, range.done),
            Some(Kind::Repeat { stride, body, .. }) => {
                body.walk_loop(base, *stride, range, visitor)
            }
            Some(&Kind::Indexed { len, ref offsets }) => {
                range.split(len, |index, items| match items {
                    Items::Partial(range) => {
                        Self::Run(len).walk_partial(
                            base.wrapping_add(offsets[index]),
                            range,
                            visitor,
                        );
                    }
                    Items::Whole { count, done } => {
                        visitor.indexed(base, &offsets[index..][..count], len, done);
                    }
                })
            }
            Some(Kind::List { parts, starts }) => {
                let first = part_at(starts, range.skip);
                range.skip -= starts[first];
                for part in &parts[first..] {
                    let (base, size) = (base.wrapping_add(part.offset), part.shape.size());
                    let len = range.len.min(size - range.skip);
                    if len == size {
                        part.shape.walk_whole(base, range.done, visitor);
                    } else {
                        part.shape.walk_partial(base, Range { len, ..range }, visitor);
                    }
                    range = Range { skip: 0, len: range.len - len, done: range.done + len };
                    if range.len == 0 {
                        break;
                    }
                }
            }
        }
    }
}

impl Nest {
    fn walk_many(
        &self,
        base: isize,
        count: usize,
        stride: isize,
        done: usize,
        visitor: &mut impl Visitor,
    ) {
        let size = self.summary.size;
        let instances = (0..count).map(|index| (step(base, index, stride), done + index * size));
        match &self.kind {
            Kind::Repeat { count, stride, body } => {
                instances
                    .for_each(|(base, done)| body.walk_many(base, *count, *stride, done, visitor));
            }
            Kind::Indexed { len, offsets } if offsets.len() > FEW_BLOCKS => {
                instances.for_each(|(base, done)| visitor.indexed(base, offsets, *len, done));
            }
            &Kind::Indexed { len, ref offsets } => {
                for (base, done) in instances {
                    for (index, &offset) in offsets.iter().enumerate() {
                        visitor.block(base.wrapping_add(offset), len, done + index * len);
                    }
                }
            }
            Kind::List { parts, .. } => {
                for (base, mut done) in instances {
                    for part in parts {
                        part.shape.walk_whole(base.wrapping_add(part.offset), done, visitor);
                        done += part.shape.size();
                    }
                }
            }
        }
    }
}

fn part_at(starts: &[usize], position: usize) -> usize {
    starts.partition_point(|&start| start <= position) - 1
}

impl Layout {
    /// The runs of memory, as offset and length, behind `len` bytes from `position` in the packed
    /// stream of `count` instances. Runs that touch come as one.
    ///
    /// # Panics
    /// If the stream is shorter, or its footprint overflows.
    pub fn blocks(&self, count: usize, position: usize, len: usize) -> Blocks<'_> {
        let end = position.saturating_add(len);
        assert!(self.footprint(count).is_some_and(|all| end <= all.len), "range outside the data");
        Blocks { layout: self, position, end, strip: Strip::default() }
    }

    /// The loop over all instances, or `None` if they are one run.
    #[inline]
    fn outer_loop(&self) -> Option<(&Shape, isize)> {
        match self.data.shape.as_loop(self.extent) {
            (&Shape::Run(len), _, stride) if stride == len as isize => None,
            (body, _, stride) => Some((body, stride)),
        }
    }

    pub(super) fn walk(&self, position: usize, len: usize, visitor: &mut impl Visitor) {
        let (base, range) = (self.data.offset, Range { skip: position, len, done: 0 });
        match self.outer_loop() {
            _ if len == 0 => {}
            None => visitor.block(base.wrapping_add_unsigned(position), len, 0),
            Some((body, stride)) => body.walk_loop(base, stride, range, visitor),
        }
    }

    /// See [`Cursor::list`](super::Cursor::list).
    pub(super) fn list(&self, position: usize, limit: usize) -> Option<BlockList<'_>> {
        let &Kind::Indexed { len, ref offsets } = self.data.shape.kind()? else { return None };
        let block = position.is_multiple_of(len).then_some(position / len)?;
        let rest = &offsets[block % offsets.len()..];
        let base = step(self.data.offset, block / offsets.len(), self.extent);
        Some(BlockList { base, offsets: &rest[..rest.len().min(limit / len)], len })
    }

    /// The longest strip that starts at `position` and has at most `limit > 0` bytes.
    pub(super) fn strip(&self, position: usize, limit: usize) -> Strip {
        let block = |offset: isize, skip: usize, len: usize| Strip {
            offset: offset.wrapping_add_unsigned(skip),
            len: len.min(limit),
            count: 1,
            stride: 0,
        };
        let Some((mut shape, mut stride)) = self.outer_loop() else {
            return block(self.data.offset, position, limit);
        };
        let (mut offset, mut skip, mut count) = (self.data.offset, position, usize::MAX);
        loop {
            let index = skip / shape.size();
            (offset, skip) = (step(offset, index, stride), skip % shape.size());
            match shape.kind() {
                None if skip == 0 && shape.size() <= limit => {
                    let len = shape.size();
                    return Strip { offset, len, count: (count - index).min(limit / len), stride };
                }
                None => return block(offset, skip, shape.size() - skip),
                Some(Kind::Repeat { count: turns, stride: inner, body }) => {
                    (shape, count, stride) = (body, *turns, *inner);
                }
                Some(Kind::Indexed { len, offsets }) => {
                    return block(
                        offset.wrapping_add(offsets[skip / len]),
                        skip % len,
                        len - skip % len,
                    );
                }
                Some(Kind::List { parts, starts }) => {
                    let index = part_at(starts, skip);
                    (offset, skip) =
                        (offset.wrapping_add(parts[index].offset), skip - starts[index]);
                    (shape, count, stride) = (&parts[index].shape, 1, 0);
                }
            }
        }
    }
}

/// The iterator of [`Layout::blocks`].
#[derive(Clone, Debug)]
pub struct Blocks<'a> {
    layout: &'a Layout,
    position: usize,
    end: usize,
    /// What is left of the strip at `position`.
    strip: Strip,
}

impl Iterator for Blocks<'_> {
    type Item = (isize, usize);

    fn next(&mut self) -> Option<(isize, usize)> {
        let mut run = None;
        while self.position < self.end {
            if self.strip.count == 0 {
                self.strip = self.layout.strip(self.position, self.end - self.position);
            }
            let (offset, len) = run.get_or_insert((self.strip.offset, 0));
            if offset.wrapping_add_unsigned(*len) != self.strip.offset {
                break;
            }
            *len += self.strip.len;
            self.position += self.strip.len;
            self.strip.offset = self.strip.offset.wrapping_add(self.strip.stride);
            self.strip.count -= 1;
        }
        run
    }
}
