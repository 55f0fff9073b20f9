//! The report as text.

#![forbid(unsafe_code)]

use std::fmt::{self, Display, Formatter};

use super::{
    Report,
    host::{Findings, Host, Library},
    paths::Trial,
};
use crate::engine::Rule;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "rsrdma {}", self.version)?;
        let alike =
            |a: &Host, b: &Host| a.findings == b.findings && a.bad_settings == b.bad_settings;
        for hosts in self.hosts.chunk_by(alike) {
            let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
            write!(f, "\nOn {}:\n{}", names.join(", "), hosts[0].findings)?;
            rows(f, "bad setting", &hosts[0].bad_settings)?;
        }
        writeln!(f, "\nPaths, each tried with a put, an accumulate and a get of 1 MiB:")?;
        let width = self.hosts.iter().map(|host| host.name.len()).max().unwrap_or(0);
        for Trial { from, to, memory, path, error, .. } in &self.paths {
            let path = path.as_deref().unwrap_or("none");
            let verdict = error.as_ref().map_or("ok".into(), |error| format!("FAILED: {error}"));
            writeln!(f, "  {from:width$} -> {to:width$}  {memory:9} memory  {path:6}  {verdict}")?;
        }
        let mut shown = Vec::new();
        for Trial { from, to, path, protocols, .. } in &self.paths {
            if let Some(path) = path.as_ref().filter(|&path| !shown.contains(&(path, protocols))) {
                shown.push((path, protocols));
                writeln!(f, "\nProtocols on the path {path}, as from {from} to {to}:")?;
                write_rules(f, protocols)?;
            }
        }
        Ok(())
    }
}

fn write_rules(f: &mut Formatter<'_>, rules: &[Rule]) -> fmt::Result {
    let first = rules.iter().map(|rule| rule.operations.len()).max().unwrap_or(0);
    let second = rules.iter().map(|rule| rule.sizes.len()).max().unwrap_or(0);
    rules.iter().try_for_each(|Rule { operations, sizes, protocol }| {
        writeln!(f, "  {operations:first$}  {sizes:second$}  {protocol}")
    })
}

impl Display for Findings {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list =
            |names: &[String]| if names.is_empty() { "none".into() } else { names.join(", ") };
        rows(f, "MPI", [&self.mpi])?;
        rows(
            f,
            "libfabric",
            [self.libfabric.as_ref().map_or("not found".into(), Library::to_string)],
        )?;
        rows(f, "providers", [list(&self.providers)])?;
        rows(f, "refused", &self.refused_providers)?;
        rows(f, "transports", [list(&self.btls)])?;
        rows(f, "CMA", [if self.cma { "works" } else { "not used" }])?;
        rows(f, "vectors", [&self.vectors])?;
        rows(f, "GPU", &self.gpus)?;
        rows(f, "GPUDirect", &self.gpu_direct)?;
        let backend = match self.gpu_backend.as_str() {
            "auto" => "direct on the path mapped, and else by the proxy",
            chosen => chosen,
        };
        rows(f, "kernels", self.gpus.first().map(|_| backend))?;
        rows(f, "advice", &self.advice)
    }
}

impl Display for Library {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.version, self.file)
    }
}

fn rows(
    f: &mut Formatter<'_>,
    label: &str,
    values: impl IntoIterator<Item: Display>,
) -> fmt::Result {
    values.into_iter().try_for_each(|value| writeln!(f, "  {label:11}  {value}"))
}
