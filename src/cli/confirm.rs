//! Has a person type a tenant's label before it is deleted.

use std::io::IsTerminal;

use anyhow::{Result, bail};

use super::output::{note, printable};
use crate::store::tenant_table::Tenant;

pub fn confirm(tenant: &Tenant, when: &str) -> Result<()> {
    let label = printable(&tenant.label);
    note(format!("Tenant {} is \"{label}\". All its data will be removed for good, {when}.", tenant.key));
    eprint!("Type its label to confirm: ");
    let mut typed = String::new();
    let length = tokio::task::block_in_place(|| std::io::stdin().read_line(&mut typed))?;
    if length == 0 || !std::io::stdin().is_terminal() {
        eprintln!();
    }
    match typed.trim() {
        _ if length == 0 => bail!("nothing was typed, so nothing was requested; --yes skips the question"),
        typed if typed == label => Ok(()),
        _ => bail!("that is not the label of tenant {}, so nothing was requested", tenant.key),
    }
}
