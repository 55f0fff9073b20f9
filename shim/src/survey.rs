//! What the component finds in its process, for `rsrdma info`.

use std::ffi::{CString, c_char};

use crate::{
    fault::contain,
    gpu::CUDA,
    ompi::{self, Library},
    process::{self, settings},
};

/// Lines of a key, a tab and a value, which are never freed. Keys may repeat.
///
/// Before `MPI_Init` it tells only whether this Open MPI is supported. The command carries this very
/// component, so the format is private to the two.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_survey() -> *const c_char {
    let survey = || match ompi::load() {
        Ok(library) if process::SETTINGS.get().is_some() => facts(library),
        Ok(_) => Vec::new(),
        Err(why) => vec![("unsupported", why.to_string())],
    };
    let facts =
        contain(|| Ok(survey())).unwrap_or_else(|fault| vec![("unsupported", fault.to_string())]);
    let line = |(key, value): (_, String)| format!("{key}\t{}\n", value.replace(['\n', '\0'], " "));
    CString::new(facts.into_iter().map(line).collect::<String>()).unwrap_or_default().into_raw()
}

fn facts(library: &Library) -> Vec<(&'static str, String)> {
    let mut facts = vec![
        ("mpi", library.version.clone()),
        ("mpi_file", library.file().unwrap_or_default().display().to_string()),
        ("vectors", osc_rdma::reduce::vector_level().into()),
    ];
    facts.extend(settings().btls.iter().map(|&name| ("btl", name.into())));
    facts.extend(settings().faults.iter().map(|fault| ("bad_setting", fault.clone())));
    if !settings().sm_cma {
        facts.push(("no_cma", "osc_rsrdma_sm_cma is off".into()));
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
    match btl_ofi::survey(&process::ofi_config(settings())) {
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
