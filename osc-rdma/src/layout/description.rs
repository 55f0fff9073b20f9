//! Layouts on the wire.
//!
//! A description is a sequence of LEB128 numbers, signed ones in zigzag form:
//!
//! ```text
//! description = nest* END shape offset extent element
//! nest        = REPEAT count stride shape | INDEXED count len step* | LIST count (step shape)*
//! shape       = 2 * (a run's length) | 2 * (an earlier nest's index) + 1
//! element     = 0 if mixed | 1 + its code
//! ```
//!
//! A step is the distance from the offset before. A nest that is used many times is written once. Sizes,
//! bounds and depth are not sent: the reader works them out, in time and memory linear in its input.

use rustc_hash::FxHashMap;

use super::{
    Layout, LayoutError, MAX_DESCRIPTION,
    shape::{Kind, Nest, Part, Shape},
};
use crate::reduce::Element;

const END: usize = 0;
const REPEAT: usize = 1;
const INDEXED: usize = 2;
const LIST: usize = 3;

impl Layout {
    /// The description from which another process rebuilds this layout. It is made once.
    pub fn encode(&self) -> Result<&[u8], LayoutError> {
        let describe = || {
            let mut writer = Writer::default();
            let shape = writer.shape(&self.data.shape)?;
            writer.unsigned(END)?;
            writer.unsigned(shape)?;
            writer.signed(self.data.offset)?;
            writer.signed(self.extent)?;
            writer.unsigned(self.element.map_or(0, |element| usize::from(element.code()) + 1))?;
            Ok(writer.bytes.into())
        };
        self.description.get_or_init(describe).as_deref().map_err(|error| *error)
    }

    /// Rebuilds a layout from a description, which it does not trust.
    pub fn decode(description: &[u8]) -> Result<Self, LayoutError> {
        if description.len() > MAX_DESCRIPTION {
            return Err(LayoutError::TooLong);
        }
        let mut reader = Reader { rest: description, nests: Vec::new() };
        while let Some(nest) = reader.nest()? {
            reader.nests.push(nest);
        }
        let data = Part { shape: reader.shape()?, offset: reader.signed()? };
        let extent = reader.signed()?;
        let element = match reader.unsigned()?.checked_sub(1) {
            None => None,
            Some(code) => {
                let element = u8::try_from(code).ok().and_then(Element::from_code);
                Some(element.ok_or(LayoutError::Malformed)?)
            }
        };
        require(reader.rest.is_empty())?;
        require(data.shape.size().is_multiple_of(element.map_or(1, Element::size)))?;
        Ok(Self::new(data, extent, element))
    }
}

fn require(well_formed: bool) -> Result<(), LayoutError> {
    if well_formed { Ok(()) } else { Err(LayoutError::Malformed) }
}

#[derive(Default)]
struct Writer {
    bytes: Vec<u8>,
    written: FxHashMap<*const Nest, usize>,
}

impl Writer {
    fn unsigned(&mut self, mut value: usize) -> Result<(), LayoutError> {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
        if self.bytes.len() > MAX_DESCRIPTION { Err(LayoutError::TooLong) } else { Ok(()) }
    }

    fn signed(&mut self, value: isize) -> Result<(), LayoutError> {
        self.unsigned(((value << 1) ^ (value >> (isize::BITS - 1))) as usize)
    }

    fn step(&mut self, last: &mut isize, offset: isize) -> Result<(), LayoutError> {
        self.signed(offset.wrapping_sub(std::mem::replace(last, offset)))
    }

    /// Writes the nests of `shape` that are new, and returns the number that names it.
    fn shape(&mut self, shape: &Shape) -> Result<usize, LayoutError> {
        let nest = match shape {
            Shape::Run(len) => return Ok(2 * len),
            Shape::Nest(nest) => &**nest,
        };
        if let Some(&name) = self.written.get(&std::ptr::from_ref(nest)) {
            return Ok(name);
        }
        let mut last = 0;
        match &nest.kind {
            Kind::Repeat { count, stride, body } => {
                let body = self.shape(body)?;
                self.unsigned(REPEAT)?;
                self.unsigned(*count)?;
                self.signed(*stride)?;
                self.unsigned(body)?;
            }
            Kind::Indexed { len, offsets } => {
                self.unsigned(INDEXED)?;
                self.unsigned(offsets.len())?;
                self.unsigned(*len)?;
                offsets.iter().try_for_each(|&offset| self.step(&mut last, offset))?;
            }
            Kind::List { parts, .. } => {
                let names: Vec<_> =
                    parts.iter().map(|part| self.shape(&part.shape)).collect::<Result<_, _>>()?;
                self.unsigned(LIST)?;
                self.unsigned(parts.len())?;
                for (part, name) in parts.iter().zip(names) {
                    self.step(&mut last, part.offset)?;
                    self.unsigned(name)?;
                }
            }
        }
        let name = 2 * self.written.len() + 1;
        self.written.insert(nest, name);
        Ok(name)
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    nests: Vec<Shape>,
}

impl Reader<'_> {
    fn unsigned(&mut self) -> Result<usize, LayoutError> {
        let mut value = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let byte = *self.rest.split_off_first().ok_or(LayoutError::Malformed)?;
            let bits = usize::from(byte & 0x7f);
            require(bits << shift >> shift == bits)?;
            value |= bits << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(LayoutError::Malformed)
    }

    fn signed(&mut self) -> Result<isize, LayoutError> {
        self.unsigned().map(|value| (value >> 1) as isize ^ -((value & 1) as isize))
    }

    fn positive(&mut self) -> Result<usize, LayoutError> {
        self.unsigned().and_then(|value| require(value > 0).map(|()| value))
    }

    fn step(&mut self, last: &mut isize) -> Result<isize, LayoutError> {
        *last = last.wrapping_add(self.signed()?);
        Ok(*last)
    }

    fn shape(&mut self) -> Result<Shape, LayoutError> {
        match self.unsigned()? {
            name if name % 2 == 0 => Shape::run(name / 2),
            name => self.nests.get(name / 2).cloned().ok_or(LayoutError::Malformed),
        }
    }

    fn inner_shape(&mut self) -> Result<Shape, LayoutError> {
        self.shape().and_then(|shape| require(shape.size() > 0).map(|()| shape))
    }

    /// Vectors grow as their items are read, so a false count reserves nothing.
    fn nest(&mut self) -> Result<Option<Shape>, LayoutError> {
        let mut last = 0;
        let shape = match self.unsigned()? {
            END => return Ok(None),
            REPEAT => {
                let (count, stride) = (self.positive()?, self.signed()?);
                self.inner_shape()?.repeated(count, stride)
            }
            INDEXED => {
                let (count, len) = (self.positive()?, self.positive()?);
                let offsets = (0..count).map(|_| self.step(&mut last));
                Shape::indexed(len, offsets.collect::<Result<_, _>>()?)
            }
            LIST => {
                let parts = (0..self.positive()?).map(|_| {
                    Ok(Part { offset: self.step(&mut last)?, shape: self.inner_shape()? })
                });
                Shape::list(parts.collect::<Result<_, _>>()?)
            }
            _ => Err(LayoutError::Malformed),
        };
        shape.map(Some)
    }
}
