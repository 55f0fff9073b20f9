//! What rsrdma finds in its process, for `rsrdma info`.

use std::ffi::{CStr, CString, c_char};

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
    if settings().cuda && CUDA.load_driver(gpu_cuda::DRIVER).is_ok() {
        let describe = |(name, bytes): (_, usize)| ("gpu", format!("{name}, {} GiB", bytes >> 30));
        match CUDA.survey() {
            Ok(gpus) => facts.extend(gpus.into_iter().map(describe)),
            Err(why) => facts.push(("no_gpu", why.to_string())),
        }
    }
    match btl_ofi::survey(&engine::ofi_config(settings())) {
        Ok(found) => {
            facts.push(("libfabric", found.version));
            facts.push(("libfabric_file", found.library.display().to_string()));
            facts.extend(found.offers.usable.into_iter().map(|name| ("provider", name)));
            facts.extend(found.offers.refused.into_iter().map(|why| ("refused", why)));
        }
        Err(why) => facts.push(("no_libfabric", why.to_string())),
    }
    facts
}
