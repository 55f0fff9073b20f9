//! A function's name as its author wrote it.

use cpp_demangle::{DemangleOptions, Symbol};

/// Fortran's compilers give every `program` the same symbol.
pub(crate) const MAIN_PROGRAM: &str = "the main program";

/// `file` is its source, if that is known.
pub(crate) fn function(symbol: &str, file: Option<&str>) -> String {
    // Compilers add such as `.constprop.0` and `._omp_fn.1` to the copies and parts that they make.
    let whole = symbol.split('.').next().filter(|start| !start.is_empty()).unwrap_or(symbol);
    rust(symbol)
        .or_else(|| cpp(whole))
        .or_else(|| fortran(whole, file.is_some_and(is_fortran)))
        .unwrap_or_else(|| whole.into())
}

/// Rust's older symbols are valid C++ too, but end with a hash.
fn rust(symbol: &str) -> Option<String> {
    let name = rustc_demangle::try_demangle(symbol).ok()?;
    Some(format!("{name:#}")).filter(|short| *short != name.to_string())
}

fn cpp(symbol: &str) -> Option<String> {
    let parsed = symbol.starts_with("_Z").then(|| Symbol::new(symbol).ok())??;
    parsed.demangle_with_options(&DemangleOptions::new().no_params().no_return_type()).ok()
}

pub(crate) fn is_fortran(file: &str) -> bool {
    let ending = file.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
    ["f", "for", "ftn", "fpp", "f77", "f90", "f95", "f03", "f08", "f18"].contains(&&*ending)
}

/// Forms that a name in C could have too count only if the source `is_fortran`.
fn fortran(symbol: &str, is_fortran: bool) -> Option<String> {
    if ["MAIN__", "MAIN_", "_QQmain"].contains(&symbol) {
        return Some(MAIN_PROGRAM.into());
    }
    if let Some((module, name)) = symbol.strip_prefix("__").and_then(|it| it.split_once("_MOD_")) {
        return Some(format!("{module}::{name}"));
    }
    // Flang puts a capital before each part.
    if let Some(parts) = symbol.strip_prefix("_Q") {
        let parts = parts.split(|c: char| c.is_ascii_uppercase()).filter(|part| !part.is_empty());
        return Some(parts.collect::<Vec<_>>().join("::"));
    }
    // Intel's compilers join the parts with these.
    let name = symbol.strip_suffix('_').filter(|_| is_fortran)?;
    Some(name.replacen("_mp_", "::", 1).replacen("_IP_", "::", 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_compilers_symbols_are_read() {
        for (symbol, file, name) in [
            ("solve.constprop.0", Some("a.c"), "solve"),
            ("helper_", Some("a.c"), "helper_"),
            ("f", None, "f"),
            ("_ZN4grid4Halo4sendEiPKd", None, "grid::Halo::send"),
            ("_ZN4grid4sendIdEEvT_.isra.0", None, "grid::send<double>"),
            ("_ZN3app4main17h0123456789abcdefE", None, "app::main"),
            ("__halo_MOD_exchange", None, "halo::exchange"),
            ("__halo_MOD_exchange._omp_fn.0", None, "halo::exchange"),
            ("exchange_", Some("a.F90"), "exchange"),
            ("halo_mp_exchange_", Some("a.f90"), "halo::exchange"),
            ("_QMhaloPexchange", None, "halo::exchange"),
            ("MAIN__", None, MAIN_PROGRAM),
        ] {
            assert_eq!(function(symbol, file), name, "{symbol}");
        }
    }
}
