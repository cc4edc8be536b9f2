//! Writes a statement's parameters into its text, where they cannot be bound.

use super::Sql;
use crate::database::literal;

/// What opens and what closes each kind of text in which `$1` is no parameter.
const QUOTES_AND_COMMENTS: [(&str, &str); 4] = [("'", "'"), ("\"", "\""), ("--", "\n"), ("/*", "*/")];

impl Sql<'_> {
    /// A query that a person can run as it stands, from a `FROM … WHERE …`.
    pub fn for_people(&self, rows: &str) -> String {
        format!("SELECT * {};", self.with_literals(&rows.replace("WHERE true AND", "WHERE")))
    }

    /// Replaces `$1` by the tenant's key and `$2` by the request.
    pub(super) fn with_literals(&self, sql: &str) -> String {
        let key = self.key.map(|key| format!("{}::{}", literal(&key.to_string()), key.key_type().sql()));
        let request = format!("{}::uuid", literal(&self.request.unwrap_or_default().to_string()));
        replace_parameters(sql, [("$1", &key.unwrap_or_default()), ("$2", &request)])
    }
}

fn replace_parameters(mut sql: &str, values: [(&str, &str); 2]) -> String {
    let mut written = String::new();
    while let Some(first) = sql.chars().next() {
        if let Some((rest, value)) = values.iter().find_map(|(name, value)| Some((sql.strip_prefix(name)?, value))) {
            written.push_str(value);
            sql = rest;
            continue;
        }
        let length = match QUOTES_AND_COMMENTS.iter().find(|(open, _)| sql.starts_with(open)) {
            Some((open, close)) => sql[open.len()..].find(close).map_or(sql.len(), |at| open.len() + at + close.len()),
            None => first.len_utf8(),
        };
        written.push_str(&sql[..length]);
        sql = &sql[length..];
    }
    written
}

#[cfg(test)]
mod tests {
    #[test]
    fn strings_names_and_comments_keep_their_dollar_signs() {
        let sql = "\"é$1\" = $1 AND b = 'it''s $2' -- isn't $1\n AND /* ' */ c = $2";
        assert_eq!(
            super::replace_parameters(sql, [("$1", "'$2'"), ("$2", "7")]),
            "\"é$1\" = '$2' AND b = 'it''s $2' -- isn't $1\n AND /* ' */ c = 7"
        );
    }
}
