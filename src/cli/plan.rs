//! `plan`: shows what a purge of one tenant would do, as a list or as a diagram.

use anyhow::Result;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::output::{Output, print_raw};
use super::{Exit, describe};
use crate::domain::blocker::Blocker;
use crate::operator::known_tenant::KnownTenant;
use crate::participants::{Preview, RetainedRows};
use crate::purge::Deployment;
use crate::purge::preflight::{Preflight, waived_by};

/// The width of the column of counts in the list.
const COUNT_WIDTH: usize = 13;

/// Show what a purge would remove, in which order, and what would block it. Writes nothing
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    /// Also count the tenant's `parent`, such as its customer, if no other tenant shares it
    #[arg(long)]
    with_parent: bool,
    /// Print a Mermaid diagram of how each table belongs to the tenant, instead of the list
    #[arg(long)]
    graph: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let known = KnownTenant::of(deployment, &args.tenant).await?;
    // Making the plan fails early if a participant is unreachable, or its rules do not fit it.
    let preflight = Preflight::with_full_plan(deployment, deployment.full_plan().await?);
    let subject = known.subject(args.with_parent);
    let waived = known.open_request().map(waived_by).unwrap_or_default();
    let blockers = preflight.blockers(&subject, &[], &waived).await;
    let previews = deployment.participants.previews(&subject, &blockers).await?;
    let refusal = deployment.tenants.refusal(&mut *deployment.control.begin_unchecked().await?, &known.key).await?;
    let exit = Exit::success_if(refusal.is_none() && blockers.is_empty());
    let tenant = known.key.to_string();
    if args.graph {
        let diagram = mermaid(&previews);
        if out == Output::Json {
            out.print(&json!({ "tenant": tenant, "graph": diagram }), []);
        } else {
            print_raw(&diagram);
        }
        return Ok(exit);
    }

    let label = known.row.map(|row| row.label);
    let mut lines = vec![match &label {
        Some(label) => format!("tenant {tenant}, \"{label}\""),
        None => format!("tenant {tenant}"),
    }];
    lines.extend(previews.iter().flat_map(|(name, preview)| participant_lines(name, preview)));
    let total = previews.iter().map(|(_, preview)| preview.counts.sum()).sum();
    lines.push(format!("{} in all", HumanCount(total)));
    lines.extend(refusal.clone());
    lines.extend(describe::blockers(&blockers));
    let participants: Vec<Value> =
        previews.iter().map(|(name, preview)| participant_json(name, preview, &blockers)).collect();
    out.print(&json!({ "tenant": tenant, "label": label, "refusal": refusal, "participants": participants }), lines);
    Ok(exit)
}

fn participant_json(name: &str, preview: &Preview, all_blockers: &[Blocker]) -> Value {
    let blockers: Vec<&Blocker> = all_blockers.iter().filter(|blocker| blocker.participant == name).collect();
    json!({
        "name": name,
        "order": preview.order,
        "strategies": preview.strategies,
        "counts": preview.counts,
        "stays": preview.stays,
        "retained": preview.retained,
        "blockers": blockers,
    })
}

fn participant_lines(name: &str, preview: &Preview) -> Vec<String> {
    let mut lines = vec![format!("{name}, in this order:")];
    let name_width = preview.strategies.keys().map(|resource| resource.chars().count()).max().unwrap_or(0);
    for resource in &preview.order {
        let count = HumanCount(preview.counts.get(resource)).to_string();
        let described = match preview.strategies.get(resource) {
            Some(strategy) => format!("{resource:name_width$}  {strategy}"),
            None => resource.clone(),
        };
        lines.push(format!("{count:>COUNT_WIDTH$}  {described}"));
        if let Some(remark) = spared_remark(preview.stays.get(resource)) {
            lines.push(format!("{:COUNT_WIDTH$}    {remark}", ""));
        }
    }
    for RetainedRows { resource, rows, why, period, .. } in &preview.retained {
        let period = humantime::format_duration(*period);
        lines.push(format!("  retains {} in {resource} for {period} ({why})", HumanCount(*rows)));
    }
    lines
}

/// Explains why a count leaves out `spared` rows or objects that the tenant uses. Returns `None` if there are none.
fn spared_remark(spared: u64) -> Option<String> {
    match spared {
        0 => None,
        1 => Some("(not counting 1 that stays, because others use it too)".to_owned()),
        _ => Some(format!("(not counting {} that stay, because others use them too)", HumanCount(spared))),
    }
}

/// Draws a box for each participant, a node for each resource, and an arrow from each owner to what it owns.
fn mermaid(previews: &[(&String, Preview)]) -> String {
    let mut lines = vec!["flowchart LR".to_owned(), "    tenant((tenant))".to_owned()];
    for (number, (name, preview)) in previews.iter().enumerate() {
        let node = |resource: &String| {
            let position = preview.order.iter().position(|other| other == resource).unwrap_or_default();
            format!("p{number}_{position}")
        };
        lines.push(format!("    subgraph p{number}[\"{}\"]", escape_for_mermaid(name)));
        for resource in &preview.order {
            let count = preview.counts.get(resource);
            lines.push(format!("        {}[\"{}: {count}\"]", node(resource), escape_for_mermaid(resource)));
        }
        lines.push("    end".to_owned());
        for edge in &preview.owners {
            let owner = edge.owner.as_ref().map_or("tenant".to_owned(), node);
            let arrow = if edge.shared { "-.->" } else { "-->" };
            lines.push(format!("    {owner} {arrow}|\"{}\"| {}", escape_for_mermaid(&edge.how), node(&edge.resource)));
        }
        if preview.owners.is_empty() {
            lines.push(format!("    tenant --> p{number}"));
        }
    }
    lines.join("\n") + "\n"
}

/// Replaces each character that could be Mermaid's syntax with its numeric entity.
fn escape_for_mermaid(text: &str) -> String {
    let is_safe = |c: char| c.is_alphanumeric() || " _.,-()".contains(c);
    text.chars().map(|c| if is_safe(c) { c.to_string() } else { format!("#{};", u32::from(c)) }).collect()
}
