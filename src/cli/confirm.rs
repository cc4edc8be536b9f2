//! Has a person type a tenant's label before a decision that is hard to take back.

use std::io::IsTerminal;

use anyhow::{Result, bail};

use super::output::{note, printable};
use crate::domain::tenant::TenantKey;
use crate::store::tenant_table::Tenant;

pub fn confirm(tenant: &Tenant, when: &str) -> Result<()> {
    note(format!("Tenant {} is \"{}\". All its data will be removed for good, {when}.", tenant.key, tenant.label));
    ask_for_label(&tenant.key, &tenant.label, "nothing was requested")
}

/// `otherwise` says what follows from a wrong answer.
pub fn ask_for_label(key: &TenantKey, label: &str, otherwise: &str) -> Result<()> {
    eprint!("Type its label to confirm: ");
    let mut typed = String::new();
    let length = tokio::task::block_in_place(|| std::io::stdin().read_line(&mut typed))?;
    if length == 0 || !std::io::stdin().is_terminal() {
        eprintln!();
    }
    match typed.trim() {
        _ if length == 0 => bail!("nothing was typed, so {otherwise}; --yes skips the question"),
        typed if typed == printable(label) => Ok(()),
        _ => bail!("that is not the label of tenant {key}, so {otherwise}"),
    }
}
