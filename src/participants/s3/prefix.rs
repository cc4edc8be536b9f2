//! Fills a tenant key into the prefix templates, and refuses a prefix that could match another tenant's objects.

use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::{KeyType, TenantKey};

const PLACEHOLDER: &str = "{tenant}";

/// The prefixes that are configured for one bucket.
pub struct Layout {
    /// This participant's prefixes, with `{tenant}` in them.
    pub templates: Vec<String>,
    /// The prefixes of every participant that uses the bucket.
    pub all_templates: Vec<String>,
    pub delimiter: char,
    /// The ledger's prefix, if it is in this bucket.
    pub ledger: Option<String>,
}

/// A prefix that contains the tenant key, ends in the delimiter, and covers no other tenant's prefix nor the ledger.
pub struct Prefix(String);

impl Prefix {
    /// Returns the tenant's prefixes. One that lies inside another is left out, since its objects would be counted
    /// twice.
    pub fn all(layout: &Layout, key: &TenantKey) -> Result<Vec<Self>> {
        let mut prefixes: Vec<Self> =
            layout.templates.iter().map(|template| Self::new(layout, template, key)).collect::<Result<_>>()?;
        prefixes.sort_by(|a, b| a.0.cmp(&b.0));
        prefixes.dedup_by(|inner, outer| inner.0.starts_with(&outer.0));
        Ok(prefixes)
    }

    fn new(layout: &Layout, template: &str, key: &TenantKey) -> Result<Self> {
        let text = key.to_string();
        let delimiter = layout.delimiter;
        // Some stores and proxies resolve `.` and `..` as a file system would.
        if matches!(text.trim(), "" | "." | "..") || text.contains(delimiter) {
            return Err(Fault::blocked(format!(
                "the tenant's key is empty, is `.` or `..`, or holds `{delimiter}`, so its prefix could match other \
                 tenants' objects"
            )));
        }
        let prefix = template.replace(PLACEHOLDER, &text);
        let overlaps = |other: &&String| covers_another_tenant(&prefix, &text, key.key_type(), other, delimiter);
        if let Some(other) = layout.all_templates.iter().find(overlaps) {
            return Err(Fault::blocked(format!(
                "for the tenant `{text}`, the prefix {template} overlaps another tenant's {other}"
            )));
        }
        if layout.ledger.as_ref().is_some_and(|ledger| prefix.starts_with(ledger) || ledger.starts_with(&prefix)) {
            return Err(Fault::blocked(format!("for the tenant `{text}`, the prefix {template} overlaps the ledger")));
        }
        Ok(Self(prefix))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Returns the tenant key that turns `pattern`, which is one segment of a template, into `segment`. For example, `42`
/// turns `org-{tenant}` into `org-42`.
fn tenant_key_in<'a>(segment: &'a str, pattern: &str, key_type: KeyType) -> Option<&'a str> {
    let start = pattern.find(PLACEHOLDER)?;
    let placeholders = pattern.matches(PLACEHOLDER).count();
    let literal_length = pattern.len() - placeholders * PLACEHOLDER.len();
    let key_length = segment.len().checked_sub(literal_length)? / placeholders;
    let key = segment.get(start..start + key_length)?;
    let spells_the_segment = pattern.replace(PLACEHOLDER, key) == segment;
    // `007` is not a match for a numeric key, since that tenant's prefix has `7`.
    let is_canonical = key_type.parse(key).is_some_and(|parsed| parsed.to_string() == key);
    (!key.is_empty() && spells_the_segment && is_canonical).then_some(key)
}

/// Whether `template`, filled with some other tenant key, could equal `prefix` or lie inside it. If instead another
/// tenant's prefix contains ours, this returns false, and it is that tenant's purge that is blocked.
fn covers_another_tenant(prefix: &str, key: &str, key_type: KeyType, template: &str, delimiter: char) -> bool {
    let ours: Vec<&str> = prefix.split_terminator(delimiter).collect();
    let theirs: Vec<&str> = template.split_terminator(delimiter).collect();
    let can_be_equal = |(ours, theirs): (&&str, &&str)| {
        ours == theirs || tenant_key_in(ours, theirs, key_type).is_some_and(|other| other != key)
    };
    ours.len() <= theirs.len() && ours.iter().zip(&theirs).all(can_be_equal)
}

/// Returns the tenant keys under whose prefixes an object lies. It does not check that those tenants exist.
pub fn owners_of(object: &str, layout: &Layout, key_type: KeyType) -> Vec<String> {
    let owner = |template: &String| {
        let mut segments = object.split(layout.delimiter).zip(template.split(layout.delimiter));
        let key = segments.find_map(|(segment, pattern)| tenant_key_in(segment, pattern, key_type))?;
        object.starts_with(&template.replace(PLACEHOLDER, key)).then(|| key.to_owned())
    };
    layout.all_templates.iter().filter_map(owner).collect()
}

/// Looks for a tenant key whose prefixes would be refused, for `check`. It tries each key that would make a segment of
/// a template equal a segment of another template or of the ledger's prefix. For example, with the templates
/// `{tenant}/` and `exports/{tenant}/`, it tries the key `exports`. `sample` is any key of the right type.
pub fn possible_overlap(layout: &Layout, sample: &TenantKey) -> Option<Fault> {
    let key_type = sample.key_type();
    let text = sample.to_string();
    let paths: Vec<String> =
        layout.all_templates.iter().chain(&layout.ledger).map(|path| path.replace(PLACEHOLDER, &text)).collect();
    let patterns = || layout.templates.iter().flat_map(|template| template.split(layout.delimiter));
    let segments = paths.iter().flat_map(|path| path.split(layout.delimiter));
    let suggested =
        segments.flat_map(|segment| patterns().filter_map(move |pattern| tenant_key_in(segment, pattern, key_type)));
    let mut keys = suggested.filter(|key| !matches!(*key, "." | "..")).filter_map(|key| key_type.parse(key));
    keys.find_map(|key| Prefix::all(layout, &key).err())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(templates: &[&str], ledger: Option<&str>) -> Layout {
        let templates: Vec<String> = templates.iter().map(ToString::to_string).collect();
        Layout { all_templates: templates.clone(), templates, delimiter: '/', ledger: ledger.map(String::from) }
    }

    fn fill(templates: &[&str], key: TenantKey) -> Result<Vec<String>> {
        Ok(Prefix::all(&layout(templates, None), &key)?.into_iter().map(|prefix| prefix.0).collect())
    }

    fn text(key: &str) -> TenantKey {
        TenantKey::Text(key.into())
    }

    #[test]
    fn no_key_widens_a_prefix() {
        for key in ["", " ", "..", "a/b", "/"] {
            assert!(fill(&["t/{tenant}/"], text(key)).is_err(), "{key:?}");
        }
        let nested = ["{tenant}/", "exports/{tenant}/", "{tenant}/logs/"];
        assert!(fill(&nested, text("exports")).is_err());
        assert_eq!(fill(&nested, text("acme")).unwrap(), ["acme/", "exports/acme/"]);
    }

    #[test]
    fn an_overlap_that_any_tenant_could_have_is_found() {
        let cases: [(&[&str], _, _, _); 6] = [
            (&["{tenant}/", "exports/{tenant}/"], None, true, false),
            (&["t/{tenant}/", "t/{tenant}-old/"], None, true, false),
            (&["{tenant}/"], Some("ledger/"), true, false),
            (&["t/{tenant}/"], Some(""), true, true),
            (&["{tenant}/", "2026/{tenant}/"], None, true, true),
            (&["a/{tenant}/", "b/{tenant}/"], Some("ledger/"), false, false),
        ];
        for (templates, ledger, with_text, with_numbers) in cases {
            let found = [text("0"), TenantKey::Int8(0)]
                .map(|sample| possible_overlap(&layout(templates, ledger), &sample).is_some());
            assert_eq!(found, [with_text, with_numbers], "{templates:?}");
        }
    }
}
