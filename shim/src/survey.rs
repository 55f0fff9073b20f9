//! What rsrdma finds in its process, for `rsrdma info`.

use std::{
    ffi::{CStr, CString, c_char},
    path::Path,
};

use osc_rdma::{
    Pinning,
    btl::{Btl, BtlError},
    try_device_rdma,
};

use crate::{
    engine,
    face::library,
    fault::contain,
    gpu::CUDA,
    parameters::{self, settings},
    process,
};

/// The body of a face's `rsrdma_survey`: lines of a key, a tab and a value, which are never freed. Keys may repeat.
///
/// Before `MPI_Init` it tells only whether the face can `load` the library. The command carries this very
/// build, so the format is private to the two.
pub fn survey(load: impl FnOnce() -> Result<(), String>) -> *const c_char {
    let survey = || match load() {
        Ok(()) if process::is_started() => facts(),
        Ok(()) => Vec::new(),
        Err(why) => vec![("unsupported", why)],
    };
    let facts =
        contain(|| Ok(survey())).unwrap_or_else(|fault| vec![("unsupported", fault.to_string())]);
    let line = |(key, value): (_, String)| format!("{key}\t{}\n", value.replace(['\n', '\0'], " "));
    CString::new(facts.into_iter().map(line).collect::<String>()).unwrap_or_default().into_raw()
}

/// For `rsrdma exec --set`, which calls it without any MPI: null, or a text that is never freed.
///
/// # Safety
/// Both must be strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_setting_fault(
    name: *const c_char,
    text: *const c_char,
) -> *const c_char {
    // SAFETY: the caller's promise.
    let [name, text] =
        [name, text].map(|string| unsafe { CStr::from_ptr(string) }.to_string_lossy());
    let fault = parameters::fault(&name, &text).and_then(|fault| CString::new(fault).ok());
    fault.map_or(std::ptr::null(), |fault| fault.into_raw())
}

fn facts() -> Vec<(&'static str, String)> {
    let mut facts = vec![
        ("mpi", library().version.clone()),
        ("mpi_file", library().file.display().to_string()),
        ("vectors", osc_rdma::reduce::vector_level().into()),
    ];
    facts.extend(settings().btls.iter().map(|&name| ("btl", name.into())));
    facts.extend(settings().faults.iter().map(|fault| ("bad_setting", fault.clone())));
    if !settings().sm_cma {
        facts.push(("no_cma", "RSRDMA_SM_CMA is off".into()));
    } else if let Err(why) = btl_sm::probe_cma() {
        facts.push(("no_cma", why.to_string()));
    }
    facts.push(("gpu_backend", settings().gpu_backend.into()));
    facts.extend(survey_gpus());
    match btl_ofi::survey(&engine::ofi_config(settings())) {
        Ok(found) => {
            let gpus = facts.iter().filter(|(key, _)| *key == "gpu").count();
            if let Some(provider) = found.offers.usable.first().filter(|_| gpus > 0) {
                facts.extend(try_gpus(provider, gpus).into_iter().map(|line| ("gpu_direct", line)));
            }
            facts.push(("libfabric", found.version));
            facts.push(("libfabric_file", found.library.display().to_string()));
            facts.extend(found.offers.usable.into_iter().map(|name| ("provider", name)));
            facts.extend(found.offers.refused.into_iter().map(|why| ("refused", why)));
        }
        Err(why) => facts.push(("no_libfabric", why.to_string())),
    }
    facts
}

/// A line for each GPU, or one that says why there is none. A host without NVIDIA's devices needs no excuse.
fn survey_gpus() -> Vec<(&'static str, String)> {
    let loaded = match settings().cuda {
        true => CUDA.load_driver(gpu_cuda::DRIVER).map_err(|cause| cause.0),
        false => Err("RSRDMA_CUDA is off".into()),
    };
    if loaded.is_err() && !Path::new("/dev/nvidiactl").exists() {
        return Vec::new();
    }
    let describe = |(name, bytes): (_, usize)| ("gpu", format!("{name}, {} GiB", bytes >> 30));
    match loaded.and_then(|()| CUDA.survey().map_err(|cause| cause.0)) {
        Ok(gpus) if gpus.is_empty() => {
            vec![("no_gpu", "the CUDA driver shows this process none".into())]
        }
        Ok(gpus) => gpus.into_iter().map(describe).collect(),
        Err(why) => vec![("no_gpu", why)],
    }
}

/// Whether each of a provider's interfaces can register the memory of each GPU.
fn try_gpus(provider: &str, gpus: usize) -> Vec<String> {
    let try_gpu = |btl: &mut dyn Btl, gpu| {
        let memory = CUDA.allocate_on(gpu, 4096).map_err(|cause| BtlError::Failed(cause.0))?;
        try_device_rdma(btl, &**CUDA, memory.span())
    };
    let (config, mut lines) = (engine::ofi_config(settings()), Vec::new());
    // The survey has loaded libfabric, and nothing else can fail.
    _ = btl_ofi::open_each_interface(&config, provider, |nic, btl| {
        match btl.and_then(|mut btl| btl.device_rdma().map(drop).map(|()| btl)) {
            Err(why) => lines.push(format!("{nic}: off, since {why}")),
            Ok(mut btl) => lines.extend((0..gpus).map(|gpu| match try_gpu(&mut *btl, gpu) {
                Ok(Pinning::DmaBuf) => format!("GPU {gpu} with {nic}: on, by dma-buf"),
                Ok(Pinning::PeerMemory) => format!("GPU {gpu} with {nic}: on, by peer memory"),
                Err(why) => format!("GPU {gpu} with {nic}: off: {why}"),
            })),
        }
    });
    lines
}
