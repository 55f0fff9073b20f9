//! Generates the bindings, and compiles the calls that libfabric's headers define inline.

use std::{env, error::Error, path::PathBuf};

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// These only go through the tables of an open object, so they need no symbol of the library.
const INLINE_CALLS: &str = "fi_(atomicmsg|av_insert|av_open|close|compare_atomicmsg|control|cq_open\
    |cq_read|cq_readerr|cq_strerror|domain|enable|endpoint|ep_bind|fetch_atomicmsg|getname|getopt\
    |inject|import_fid|mr_bind|mr_desc|mr_enable|mr_key|mr_reg|mr_reg_cuda|query_atomic|readmsg|recv|sendv?\
    |set_manual_progress|setopt|trywait|wait|wait_open|writemsg)";

/// Gives each macro the type of the fields that it is used with.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        let is_mode_or_error = name.starts_with("FI_MR_") || name.starts_with("FI_E");
        let is_int = is_mode_or_error && i32::try_from(value).is_ok();
        Some(if is_int { IntKind::I32 } else { IntKind::U64 })
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let inline_calls = out.join("inline_calls.c");
    println!("cargo::rerun-if-env-changed=CPATH");
    bindgen::builder()
        .header("wrapper.h")
        .allowlist_function(INLINE_CALLS)
        .allowlist_type("fi_(cq_msg_entry|cq_err_entry_1_20|context2|dmabuf|info)|fid_mem_monitor")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_static_fns(true)
        .wrap_static_fns_path(&inline_calls)
        .parse_callbacks(Box::new(MacroTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .map_err(|error| format!("{error}; install libfabric-dev, or name its headers in CPATH"))?
        .write_to_file(out.join("bindings.rs"))?;
    cc::Build::new().file(inline_calls).include(".").flag("-w").try_compile("fabric_inline")?;
    Ok(())
}
