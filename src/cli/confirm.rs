//! Asks the user to type a tenant's label before a decision that is hard to undo.

use std::io::IsTerminal;

use anyhow::{Result, bail};

use super::output::{note, printable};
use crate::domain::tenant::TenantKey;
use crate::store::tenant_table::Tenant;

/// Asks for confirmation of a purge. `when` ends the sentence that announces it, such as "starting now".
pub fn confirm_purge(tenant: &Tenant, when: &str) -> Result<()> {
    note(format!("Tenant {} is \"{}\". All its data will be removed permanently, {when}.", tenant.key, tenant.label));
    ask_for_label(&tenant.key, &tenant.label, "nothing was requested")
}

/// Fails unless the user types `label`. The error ends with `consequence`, such as "nothing was requested".
pub fn ask_for_label(key: &TenantKey, label: &str, consequence: &str) -> Result<()> {
    eprint!("Type its label to confirm: ");
    let mut typed = String::new();
    tokio::task::block_in_place(|| std::io::stdin().read_line(&mut typed))?;
    // At the end of input, or with piped input, no terminal has echoed a line break, so end the prompt's line here.
    if typed.is_empty() || !std::io::stdin().is_terminal() {
        eprintln!();
    }
    if typed.is_empty() {
        bail!("nothing was typed, so {consequence}; --yes skips the question");
    }
    // Compare with the label as it was shown, with its control characters escaped, since that is what the user copies.
    if typed.trim() != printable(label) {
        bail!("that is not the label of tenant {key}, so {consequence}");
    }
    Ok(())
}
