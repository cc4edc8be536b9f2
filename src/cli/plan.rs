use anyhow::Result;
use indicatif::HumanCount;
use serde_json::json;

use super::Exit;
use super::output::{Output, describe_blockers, raw};
use crate::operator::request::Lookup;
use crate::participants::{Kept, Preview};
use crate::purge::Deployment;
use crate::purge::preflight::{Preflight, waived_by};

/// Show what a purge would remove, in which order, and what would block it. Writes nothing
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    /// Count the tenant's `parent` too, if no other tenant has it
    #[arg(long)]
    with_parent: bool,
    /// Print who owns what as a Mermaid diagram instead
    #[arg(long)]
    graph: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let lookup = Lookup::of(deployment, &args.tenant).await?;
    deployment.full_plan().await?;
    let subject = lookup.subject(args.with_parent);
    let waived = lookup.open_request().map(waived_by).unwrap_or_default();
    let blockers = Preflight::start(deployment).await.blockers(&subject, &[], &waived).await;
    let previews = deployment.previews(&subject, &blockers).await?;
    let refusal = deployment.tenants.refusal(&mut *deployment.control.begin().await?, &lookup.key).await?;
    let exit = Exit::of(refusal.is_none() && blockers.is_empty());
    let (tenant, label) = (lookup.key.to_string(), lookup.row.map(|row| row.label));
    if args.graph {
        let diagram = mermaid(&previews);
        if out.json {
            out.print(&json!({ "tenant": tenant, "graph": diagram }), [])
        } else {
            raw(&diagram)
        }
        return Ok(exit);
    }
    let mut lines =
        vec![format!("tenant {tenant}{}", label.as_ref().map(|label| format!(", \"{label}\"")).unwrap_or_default())];
    lines.extend(previews.iter().flat_map(|(name, preview)| describe(name, preview)));
    lines.push(format!("{} in all", HumanCount(previews.iter().map(|(_, preview)| preview.counts.sum()).sum())));
    lines.extend(refusal.iter().cloned());
    lines.extend(describe_blockers(&blockers));
    let as_json = |(name, preview): &(&String, Preview)| {
        let Preview { order, counts, stays, retained, .. } = preview;
        let own: Vec<_> = blockers.iter().filter(|blocker| blocker.participant == **name).collect();
        json!({ "name": name, "order": order, "counts": counts, "stays": stays, "retained": retained, "blockers": own })
    };
    let participants: Vec<_> = previews.iter().map(as_json).collect();
    out.print(&json!({ "tenant": tenant, "label": label, "refusal": refusal, "participants": participants }), lines);
    Ok(exit)
}

fn describe(name: &str, preview: &Preview) -> Vec<String> {
    let line = |resource: &String| {
        let count = HumanCount(preview.counts.get(resource)).to_string();
        match preview.stays.get(resource) {
            0 => format!("{count:>13}  {resource}"),
            stays => format!("{count:>13}  {resource} ({} more stay, because others refer to them)", HumanCount(stays)),
        }
    };
    let retained = preview.retained.iter().map(|Kept { resource, rows, why, period, .. }| {
        format!("  retains {} in {resource} for {} ({why})", HumanCount(*rows), humantime::format_duration(*period))
    });
    [format!("{name}, in this order:")].into_iter().chain(preview.order.iter().map(line)).chain(retained).collect()
}

fn mermaid(previews: &[(&String, Preview)]) -> String {
    let text = |name: &str| -> String {
        name.chars()
            .map(|c| {
                if c.is_alphanumeric() || " _.,-()".contains(c) { c.to_string() } else { format!("#{};", u32::from(c)) }
            })
            .collect()
    };
    let mut lines = vec!["flowchart LR".to_owned(), "    tenant((tenant))".to_owned()];
    for (number, (name, preview)) in previews.iter().enumerate() {
        let node = |resource: &String| {
            format!("p{number}_{}", preview.order.iter().position(|other| other == resource).unwrap_or_default())
        };
        lines.push(format!("    subgraph p{number}[\"{}\"]", text(name)));
        lines.extend(preview.order.iter().map(|resource| {
            format!("        {}[\"{}: {}\"]", node(resource), text(resource), preview.counts.get(resource))
        }));
        lines.push("    end".to_owned());
        for edge in &preview.owners {
            let (owner, arrow) =
                (edge.owner.as_ref().map_or("tenant".to_owned(), node), if edge.shared { "-.->" } else { "-->" });
            lines.push(format!("    {owner} {arrow}|\"{}\"| {}", text(&edge.how), node(&edge.resource)));
        }
        lines.extend(preview.owners.is_empty().then(|| format!("    tenant --> p{number}")));
    }
    lines.join("\n") + "\n"
}
