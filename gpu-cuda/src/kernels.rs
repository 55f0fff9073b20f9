//! The kernels of `kernel/kernels.cu`, as one context has loaded them.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
    sync::{Arc, Mutex},
};

use crate::driver::{Driver, Handle, LaunchAttribute, LaunchConfig, Result, call};

const PTX: &str = concat!(include_str!("../kernel/kernels.ptx"), "\0");

pub(crate) const WARP: u32 = 32;
pub(crate) const THREADS_PER_BLOCK: u32 = 256;
/// About two for each place on a large GPU. More would only lengthen the count of those that are finished.
const MAX_BLOCKS: u32 = 2048;

#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    ApplyPieces,
    CopyVectors,
    AddReals,
    AddVectors,
    ServeMailbox,
    StreamApply,
    StreamHandOver,
    StreamFlush,
    StreamWait,
    StreamCheckRows,
    StreamApplyRows,
    StreamEndRows,
}

impl Kernel {
    const NAMES: [&CStr; 12] = [
        c"apply_pieces",
        c"copy_vectors",
        c"add_reals",
        c"add_vectors",
        c"serve_mailbox",
        c"stream_apply",
        c"stream_hand_over",
        c"stream_flush",
        c"stream_wait",
        c"stream_check_rows",
        c"stream_apply_rows",
        c"stream_end_rows",
    ];

    /// Whether it waits by itself for the kernel before it, and so may start while that runs.
    fn may_start_early(self) -> bool {
        self as usize >= Self::StreamApply as usize
    }
}

/// `rows` times `blocks` blocks of `threads` threads.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: u32,
    pub(crate) rows: u32,
    pub(crate) threads: u32,
}

impl Grid {
    pub(crate) fn one_block(threads: u32) -> Self {
        Self { blocks: 1, rows: 1, threads }
    }

    /// Enough threads for so many units of work, or for a large GPU.
    pub(crate) fn covering(units: u32) -> Self {
        let threads = units.next_multiple_of(WARP).min(THREADS_PER_BLOCK);
        Self { blocks: units.div_ceil(threads).min(MAX_BLOCKS), rows: 1, threads }
    }
}

/// Those in contexts other than a GPU's own, by the ids of the contexts.
pub(crate) type OtherKernels = Mutex<Vec<(u64, Arc<Kernels>)>>;

pub(crate) struct Kernels {
    driver: Arc<Driver>,
    /// By [`Kernel`].
    functions: [Handle; Kernel::NAMES.len()],
    /// Whether the GPU and the driver have programmatic dependent launches, which hide most of the gap
    /// between two kernels of a stream.
    overlaps_launches: bool,
}

impl Kernels {
    /// Loads them into the current context. The driver makes that wait for its running kernels.
    pub(crate) fn load(driver: &Arc<Driver>, device: c_int) -> Result<Self> {
        const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
        /// The first that can capture such launches in a graph.
        const CUDA_12_3: c_int = 12030;
        const SHARED_MEMORY_CARVEOUT: c_int = 9;
        let (mut version, mut module, mut functions) = (0, Handle::NULL, [Handle::NULL; _]);
        // SAFETY: it only writes the answer.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        let overlaps_launches = version >= CUDA_12_3
            && driver.device_attribute(device, COMPUTE_CAPABILITY_MAJOR) >= Some(9);
        let ptx = if overlaps_launches { &for_sm_90() } else { PTX };
        // SAFETY: each call writes its answer, and reads only strings and the handles made before it.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, ptx.as_ptr()))?;
            for (function, name) in functions.iter_mut().zip(Kernel::NAMES) {
                call!(driver, cuModuleGetFunction(function, module, name.as_ptr()))?;
                // A kernel that prefers more shared memory cannot join a running one.
                call!(driver, cuFuncSetAttribute(*function, SHARED_MEMORY_CARVEOUT, 0))?;
            }
        }
        Ok(Self { driver: driver.clone(), functions, overlaps_launches })
    }

    /// Launches a kernel whose arguments are `first`, and then some of `rest`.
    ///
    /// # Safety
    /// Their context must be current, and the kernel be sound on those arguments.
    pub(crate) unsafe fn launch<T>(
        &self,
        kernel: Kernel,
        Grid { blocks, rows, threads }: Grid,
        stream: Handle,
        first: &T,
        rest: &[u64],
    ) -> Result<()> {
        const MAY_START_EARLY: LaunchAttribute = LaunchAttribute(6, [1, 0, 0, 0, 0, 0, 0, 0]);
        let mut arguments = [ptr::from_ref(first).cast::<c_void>(); 5];
        for (argument, word) in arguments[1..].iter_mut().zip(rest) {
            *argument = ptr::from_ref(word).cast();
        }
        let (driver, function) = (&self.driver, self.functions[kernel as usize]);
        let (arguments, no_extras) = (arguments.as_ptr(), ptr::null());
        if let Some(launch) = driver.cuLaunchKernelEx
            && self.overlaps_launches
            && kernel.may_start_early()
        {
            let config = LaunchConfig {
                blocks: [blocks, rows, 1],
                threads: [threads, 1, 1],
                shared_bytes: 0,
                stream,
                attribute: &MAY_START_EARLY,
                attributes: 1,
            };
            // SAFETY: the caller's promise.
            let status = unsafe { launch(&config, function, arguments, no_extras) };
            return driver.check("cuLaunchKernelEx", status);
        }
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                driver,
                cuLaunchKernel(
                    function, blocks, rows, 1, threads, 1, 1, 0, stream, arguments, no_extras
                )
            )
        }
    }
}

/// The PTX with the instructions that need compute capability 9.0, which are comments in the file.
fn for_sm_90() -> String {
    PTX.replacen(".version 6.3\n.target sm_70", ".version 8.1\n.target sm_90", 1)
        .replace("// sm_90: ", "")
        .replace("/* older */", "//")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel that started early and did not wait would read old data.
    #[test]
    fn every_kernel_that_may_start_early_waits() {
        let ptx = for_sm_90();
        assert!(ptx.contains(".target sm_90"));
        for name in Kernel::NAMES.map(|name| name.to_str().unwrap()) {
            let (_, rest) = ptx.split_once(&format!(".entry {name}(")).unwrap();
            let (body, _) = rest.split_once("\n}\n").unwrap();
            assert_eq!(body.contains("\tgriddepcontrol.wait;"), name.starts_with("stream_"));
        }
    }
}
