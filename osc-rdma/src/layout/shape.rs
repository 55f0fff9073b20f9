//! The loop nest itself. Every constructor checks its arithmetic, so a walk need not.

use std::sync::Arc;

use super::{LayoutError, MAX_DEPTH};

/// Where data lies, relative to an origin. Only a whole layout's shape may be empty.
#[derive(Clone, Debug)]
pub(super) enum Shape {
    /// So many bytes from the origin.
    Run(usize),
    Nest(Arc<Nest>),
}

#[derive(Debug)]
pub(super) struct Nest {
    pub summary: Summary,
    pub kind: Kind,
}

#[derive(Debug)]
pub(super) enum Kind {
    Repeat {
        count: usize,
        stride: isize,
        body: Shape,
    },
    /// Runs of one length.
    Indexed {
        len: usize,
        offsets: Box<[isize]>,
    },
    /// Anything else. `starts` has each part's position in the packed stream.
    List {
        parts: Box<[Part]>,
        starts: Box<[usize]>,
    },
}

/// A shape, and where its origin is.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub offset: isize,
    pub shape: Shape,
}

/// What is known of a shape without walking it. `size` and `high - low` fit an `isize`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    pub size: usize,
    pub low: isize,
    pub high: isize,
    /// The greatest common divisor of the lengths of the runs.
    pub grain: usize,
    /// How many runs there are.
    pub runs: usize,
    depth: usize,
}

impl Summary {
    fn checked(self) -> Option<Self> {
        self.high.checked_sub(self.low)?;
        isize::try_from(self.size).ok().map(|_| self)
    }

    pub fn shifted(self, offset: isize) -> Option<Self> {
        let (low, high) = (self.low.checked_add(offset)?, self.high.checked_add(offset)?);
        Some(Self { low, high, ..self })
    }

    /// `count` must not be zero.
    pub fn repeated(self, count: usize, stride: isize) -> Option<Self> {
        let last = self.shifted(isize::try_from(count - 1).ok()?.checked_mul(stride)?)?;
        let (low, high) = (self.low.min(last.low), self.high.max(last.high));
        let (size, runs) = (self.size.checked_mul(count)?, self.runs.saturating_mul(count));
        Self { size, low, high, runs, ..self }.checked()
    }

    fn followed_by(self, next: Self) -> Option<Self> {
        let joined = Self {
            size: self.size.checked_add(next.size)?,
            low: self.low.min(next.low),
            high: self.high.max(next.high),
            grain: gcd(next.grain, self.grain),
            runs: self.runs.saturating_add(next.runs),
            depth: self.depth.max(next.depth),
        };
        joined.checked()
    }

    /// `None` if there is nothing to sum up, or on overflow.
    pub fn of_all(mut each: impl Iterator<Item = Option<Self>>) -> Option<Self> {
        let first = each.next()??;
        each.try_fold(first, |all, next| all.followed_by(next?))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 || a == b { a } else { gcd(b, a % b) }
}

/// The least and the greatest of one or more offsets.
pub(super) fn bounds(offsets: &[isize]) -> (isize, isize) {
    offsets
        .iter()
        .fold((isize::MAX, isize::MIN), |(least, most), &at| (least.min(at), most.max(at)))
}

impl Shape {
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Run(len) => *len,
            Self::Nest(nest) => nest.summary.size,
        }
    }

    #[inline]
    pub fn summary(&self) -> Summary {
        match *self {
            Self::Run(len) => {
                Summary { size: len, low: 0, high: len as isize, grain: len, runs: 1, depth: 0 }
            }
            Self::Nest(ref nest) => nest.summary,
        }
    }

    #[inline]
    pub fn kind(&self) -> Option<&Kind> {
        match self {
            Self::Run(_) => None,
            Self::Nest(nest) => Some(&nest.kind),
        }
    }

    /// Whether the two are known to be equal without a look inside.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Run(a), Self::Run(b)) => a == b,
            (Self::Nest(a), Self::Nest(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }

    /// As [`is_same`](Self::is_same), but it also compares the parts of two lists.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Part, &Part)| a.offset == b.offset && a.shape.is_same(&b.shape);
        match (self.kind(), other.kind()) {
            (Some(Kind::List { parts: a, .. }), Some(Kind::List { parts: b, .. })) => {
                a.len() == b.len() && a.iter().zip(b).all(is_same)
            }
            _ => self.is_same(other),
        }
    }

    pub fn run(len: usize) -> Result<Self, LayoutError> {
        isize::try_from(len).map(|_| Self::Run(len)).map_err(|_| LayoutError::Overflow)
    }

    fn nest(summary: Option<Summary>, kind: Kind) -> Result<Self, LayoutError> {
        let mut summary = summary.ok_or(LayoutError::Overflow)?;
        summary.depth += 1;
        if summary.depth > MAX_DEPTH {
            return Err(LayoutError::TooDeep);
        }
        Ok(Self::Nest(Arc::new(Nest { summary, kind })))
    }

    /// The simplest shape for `count` of these, `stride` bytes apart.
    pub fn repeated(&self, count: usize, stride: isize) -> Result<Self, LayoutError> {
        if count == 0 || self.size() == 0 {
            return Ok(Self::Run(0));
        }
        if count == 1 {
            return Ok(self.clone());
        }
        let (body, inner, stride) = self.as_loop(stride);
        let count = count.checked_mul(inner).ok_or(LayoutError::Overflow)?;
        match *body {
            Self::Run(len) if stride == len as isize => {
                Self::run(len.checked_mul(count).ok_or(LayoutError::Overflow)?)
            }
            _ => {
                let summary = body.summary().repeated(count, stride);
                Self::nest(summary, Kind::Repeat { count, stride, body: body.clone() })
            }
        }
    }

    /// The body, the turns per instance and the stride of one loop over instances `stride` apart. It is
    /// this shape's own loop, if each instance carries on where the last left off.
    #[inline]
    pub fn as_loop(&self, stride: isize) -> (&Self, usize, isize) {
        match self.kind() {
            Some(&Kind::Repeat { count, stride: inner, ref body })
                if inner.checked_mul(count as isize) == Some(stride) =>
            {
                (body, count, inner)
            }
            _ => (self, 1, stride),
        }
    }

    /// Runs of `len > 0` bytes at one or more offsets, as given.
    pub fn indexed(len: usize, offsets: Vec<isize>) -> Result<Self, LayoutError> {
        let run = Self::run(len)?.summary();
        let (least, most) = bounds(&offsets);
        let summary = run.shifted(most).zip(len.checked_mul(offsets.len()));
        let summary = summary.and_then(|(last, size)| {
            Summary { size, low: least, runs: offsets.len(), ..last }.checked()
        });
        Self::nest(summary, Kind::Indexed { len, offsets: offsets.into() })
    }

    /// One or more non-empty parts, as given.
    pub fn list(parts: Vec<Part>) -> Result<Self, LayoutError> {
        let summary = Summary::of_all(parts.iter().map(Part::summary));
        summary.ok_or(LayoutError::Overflow)?;
        let advance = |next: &mut usize, part: &Part| {
            Some(std::mem::replace(next, *next + part.shape.size()))
        };
        let starts = parts.iter().scan(0, advance).collect();
        Self::nest(summary, Kind::List { parts: parts.into(), starts })
    }
}

impl Part {
    pub const fn run(offset: isize, len: usize) -> Self {
        Self { offset, shape: Shape::Run(len) }
    }

    pub fn summary(&self) -> Option<Summary> {
        self.shape.summary().shifted(self.offset)
    }

    pub fn shifted(self, by: isize) -> Result<Self, LayoutError> {
        Ok(Self { offset: self.offset.checked_add(by).ok_or(LayoutError::Overflow)?, ..self })
    }
}
