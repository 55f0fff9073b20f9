//! Which parts of a file's mapping the program has left in place.
//!
//! Nothing here allocates, since memory hooks and forked children use it.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
};

use bytemuck::{Pod, Zeroable};
use nix::sys::mman::ProtFlags;

use super::{
    pages::{PAGE, READ_WRITE},
    unhooked,
};

/// Where a chunk of a file was mapped. Its first and last pages are never the program's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct View {
    pub start: usize,
    pub end: usize,
    pub inode: u64,
    pub offset: u64,
}

impl View {
    /// Those of `addresses` that the program may have been given, in whole pages.
    pub fn pages_among(&self, addresses: &Range<usize>) -> Range<usize> {
        let start = addresses.start.max(self.start) / *PAGE * *PAGE;
        start..addresses.end.min(self.end - *PAGE).next_multiple_of(*PAGE)
    }

    pub fn in_file(&self, addresses: &Range<usize>) -> Range<u64> {
        let start = self.offset + (addresses.start - self.start) as u64;
        start..start + addresses.len() as u64
    }

    /// Visits the parts of `addresses` that still show the file, with the access that each allows.
    pub fn visit_parts(
        &self,
        addresses: &Range<usize>,
        mut visit: impl FnMut(Range<usize>, ProtFlags) -> io::Result<()>,
    ) -> io::Result<()> {
        let pages = self.pages_among(addresses);
        if pages.is_empty() {
            return Ok(());
        }
        if unhooked::is_one_area(self.start..pages.end, self.end) {
            return visit(pages, READ_WRITE);
        }
        for area in Areas::open()? {
            let Area { addresses, access, is_shared, offset, inode } = area?;
            if addresses.start >= pages.end {
                break;
            }
            let part = addresses.start.max(pages.start)..addresses.end.min(pages.end);
            let is_in_place =
                || offset + (part.start - addresses.start) as u64 == self.in_file(&part).start;
            if !part.is_empty() && is_shared && inode == self.inode && is_in_place() {
                visit(part, access)?;
            }
        }
        Ok(())
    }

    /// Whether all of `addresses` still show the file.
    pub fn shows(&self, addresses: &Range<usize>) -> bool {
        let mut missing = self.pages_among(addresses).len();
        let visited = self.visit_parts(addresses, |part, _| {
            missing -= part.len();
            Ok(())
        });
        visited.is_ok() && missing == 0
    }
}

/// A line of `/proc/self/maps`.
struct Area {
    addresses: Range<usize>,
    access: ProtFlags,
    is_shared: bool,
    offset: u64,
    inode: u64,
}

impl Area {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|byte| *byte == b' ').map(str::from_utf8);
        let mut field = || fields.next()?.ok();
        let (addresses, mode, offset, _device, inode) =
            (field()?, field()?, field()?, field()?, field()?);
        let (start, end) = addresses.split_once('-')?;
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let mut access = ProtFlags::PROT_NONE;
        access.set(ProtFlags::PROT_READ, mode.contains('r'));
        access.set(ProtFlags::PROT_WRITE, mode.contains('w'));
        access.set(ProtFlags::PROT_EXEC, mode.contains('x'));
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            access,
            is_shared: mode.contains('s'),
            offset: hex(offset)? as u64,
            inode: inode.parse().ok()?,
        })
    }
}

/// This process's areas, by rising address.
struct Areas {
    maps: File,
    buffer: [u8; 1024],
    unread: Range<usize>,
}

impl Areas {
    fn open() -> io::Result<Self> {
        Ok(Self { maps: File::open("/proc/self/maps")?, buffer: [0; _], unread: 0..0 })
    }

    fn read(&mut self) -> io::Result<Option<Area>> {
        // All fields but the path fit.
        let (mut head, mut len) = ([0; 128], 0);
        loop {
            let Some(index) = self.unread.next() else {
                self.unread = 0..self.maps.read(&mut self.buffer)?;
                if self.unread.is_empty() {
                    return Ok(None);
                }
                continue;
            };
            if self.buffer[index] == b'\n' {
                return Area::parse(&head[..len])
                    .map(Some)
                    .ok_or(io::ErrorKind::InvalidData.into());
            }
            if len < head.len() {
                head[len] = self.buffer[index];
                len += 1;
            }
        }
    }
}

impl Iterator for Areas {
    type Item = io::Result<Area>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
