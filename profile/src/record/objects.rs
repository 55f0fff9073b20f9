//! Turns this process's stacks into those of the file.

use rsrdma_source::{Location, PythonLine, Stack};
use rustc_hash::FxHashMap;

use crate::format::{self, Object};

/// The objects that the stacks so far refer to, with their indices.
#[derive(Default)]
pub(super) struct Objects(FxHashMap<Object, u32>);

impl Objects {
    pub fn encode(&mut self, stack: &Stack) -> format::Stack {
        let frames = stack.sites().iter().map_while(|site| match site.locate() {
            Location::Call(binary, address) => Some((Object::Binary(binary), address)),
            Location::Python(PythonLine { file, function, line }) => {
                Some((Object::Python { file, function }, line.into()))
            }
            Location::Instruction(..) | Location::Unknown => None,
        });
        let index = |(object, place)| {
            let next = self.0.len() as u32;
            (*self.0.entry(object).or_insert(next), place)
        };
        frames.map(index).collect()
    }

    pub fn into_list(self) -> Vec<Object> {
        let mut objects = Vec::from_iter(self.0);
        objects.sort_by_key(|&(_, index)| index);
        objects.into_iter().map(|(object, _)| object).collect()
    }
}
