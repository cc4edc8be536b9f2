//! Properties of tenants' prefixes in a bucket. Layouts and tenant keys are made of the same few words, so that they
//! often collide.

use fastrand::Rng;

use super::{for_seeds, one_of, text_of};
use crate::domain::tenant::{KeyType, TenantKey};
use crate::participants::s3::prefix::{Layout, Prefix, owners_of};

const WORDS: [&str; 10] = ["1", "2", "11", "12", "-1", "a", "a1", "1-1", "1-old", "old"];
const SEGMENTS: [&str; 6] = ["{tenant}", "{tenant}", "a{tenant}", "1{tenant}", "{tenant}-old", "{tenant}-{tenant}"];

fn template(rng: &mut Rng, delimiter: char) -> String {
    let mut segments: Vec<&str> = (0..rng.usize(..3))
        .map(|_| if rng.u8(..6) == 0 { one_of(rng, &SEGMENTS) } else { one_of(rng, &WORDS) })
        .collect();
    segments.insert(rng.usize(..=segments.len()), one_of(rng, &SEGMENTS));
    segments.iter().map(|segment| format!("{segment}{delimiter}")).collect()
}

fn layout(rng: &mut Rng) -> (Layout, KeyType) {
    let delimiter = one_of(rng, &['/', '/', '/', ':', '-']);
    let all_templates: Vec<String> = (0..rng.usize(1..=3)).map(|_| template(rng, delimiter)).collect();
    let templates = all_templates[..rng.usize(1..=all_templates.len())].to_vec();
    let ledger = (rng.u8(..4) == 0).then(|| format!("{}/", one_of(rng, &WORDS)));
    (Layout { templates, all_templates, delimiter, ledger }, one_of(rng, &[KeyType::Int8, KeyType::Text]))
}

/// Returns the tenant keys that are valid for this type and can have a prefix in this layout.
fn keys(key_type: KeyType, layout: &Layout) -> Vec<TenantKey> {
    WORDS.iter().filter(|word| !word.contains(layout.delimiter)).filter_map(|word| key_type.parse(word)).collect()
}

fn fill(template: &str, key: &impl ToString) -> String {
    template.replace("{tenant}", &key.to_string())
}

#[test]
fn a_tenants_prefixes_cover_all_its_own_objects_once_and_no_neighbours_nor_the_ledger() {
    let mut granted = 0;
    let mut blocked = 0;
    for_seeds(1500, |rng| {
        let (layout, key_type) = layout(rng);
        let keys = keys(key_type, &layout);
        for key in &keys {
            let Ok(prefixes) = Prefix::all(&layout, key) else {
                blocked += 1;
                continue;
            };
            granted += 1;
            let covering = |path: &str| prefixes.iter().filter(|prefix| path.starts_with(prefix.as_str())).count();
            assert!(prefixes.iter().all(|prefix| prefix.as_str().ends_with(layout.delimiter)));
            assert!(layout.templates.iter().all(|template| covering(&fill(template, key)) == 1));
            assert!(layout.ledger.iter().all(|ledger| covering(&format!("{ledger}deployment.json")) == 0));
            for other in keys.iter().filter(|other| *other != key) {
                for template in &layout.all_templates {
                    let theirs = fill(template, other);
                    assert_eq!(covering(&theirs), 0, "{key} takes {theirs} of {other} in {:?}", layout.all_templates);
                }
            }
        }
    });
    assert!(granted > 500 && blocked > 500, "{granted} granted, {blocked} blocked");
}

#[test]
fn an_objects_owners_are_just_the_tenants_under_whose_prefixes_it_lies() {
    for_seeds(3000, |rng| {
        let (layout, key_type) = layout(rng);
        let keys = keys(key_type, &layout);
        let start = fill(&layout.all_templates[0], &keys[rng.usize(..keys.len())]);
        let object = start[..start.len() - rng.usize(..2)].to_owned() + &text_of(rng, &["1", "a", "/", "-", "é"], 4);
        let lies_under = |key: &String| layout.all_templates.iter().any(|t| object.starts_with(&fill(t, key)));
        let owners = owners_of(&object, &layout, key_type);
        assert!(owners.iter().all(lies_under), "{object}: {owners:?}");
        for key in keys.iter().map(TenantKey::to_string).filter(lies_under) {
            assert!(owners.contains(&key), "{object} lies under {key} in {:?}, not {owners:?}", layout.all_templates);
        }
    });
}
