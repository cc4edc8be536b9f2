//! When the tenant table takes two spellings for the same key.

use super::{Column, Index, Relation};
use crate::config::Tenants;
use crate::database::Database;
use crate::domain::fault::Result;

/// The type beneath any domain, its length, and a collation under which different strings can be equal.
const KEY_COLUMN: &str = "
    WITH RECURSIVE types AS (
        SELECT atttypid AS type, atttypmod AS modifier, attcollation
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname = $1
          AND relkind IN ('r', 'p') AND attname = $2
        UNION ALL
        SELECT typbasetype, greatest(modifier, typtypmod), attcollation FROM types JOIN pg_type t ON t.oid = type AND typtype = 'd')
    SELECT typname::text, modifier - 4,
           (SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation
            WHERE oid = attcollation AND NOT collisdeterministic)
    FROM types JOIN pg_type t ON t.oid = type AND typtype <> 'd'";

/// A tenant column of type `text` or `varchar` must be compared in this way, and not by its own `=`.
#[derive(Clone, PartialEq)]
pub enum KeyEquality {
    Exact,
    /// Applications write a uuid in either case.
    Uuid,
    /// `char(n)`, which applications read padded to that length.
    Padded(i32),
    /// `citext`
    IgnoresCase,
    /// A nondeterministic collation, by its qualified name.
    Collation(String),
}

impl KeyEquality {
    /// `control` is the database with the tenant table.
    pub async fn read(control: &Database, tenants: &Tenants) -> Result<Self> {
        let query = sqlx::query_as(KEY_COLUMN).bind(&tenants.table).bind(&tenants.key);
        let found: Option<(String, i32, Option<String>)> = query.fetch_optional(&mut *control.begin().await?).await?;
        Ok(match found.as_ref().map(|(name, length, collation)| (name.as_str(), *length, collation)) {
            Some(("uuid", ..)) => Self::Uuid,
            Some(("citext", ..)) => Self::IgnoresCase,
            Some((.., Some(collation))) => Self::Collation(collation.clone()),
            Some(("bpchar", length @ (1..), _)) => Self::Padded(length),
            _ => Self::Exact,
        })
    }

    /// How a tenant column is compared with the key: `Exact` where the column's own `=` is right.
    pub fn for_column(&self, column: &Column) -> &Self {
        let is_named = |name: &str| column.base_type.rsplit('.').next() == Some(name);
        match self {
            _ if !column.is_string() => &Self::Exact,
            Self::IgnoresCase if is_named("citext") => &Self::Exact,
            Self::Padded(_) if is_named("bpchar") => &Self::Exact,
            Self::Collation(name) if column.collation.as_ref() == Some(name) => &Self::Exact,
            _ => self,
        }
    }

    /// The expression that an index needs to serve this comparison, if a plain index on the column does not.
    pub fn index_expression(&self, column: &str) -> Option<String> {
        matches!(self, Self::IgnoresCase | Self::Collation(_)).then(|| self.normalize(column))
    }

    /// Whether the relation has an index on that expression.
    pub fn is_indexed(&self, relation: &Relation, column: &str) -> bool {
        let lowers_it = |expression: &String| {
            let argument =
                expression.strip_prefix("lower(").and_then(|rest| rest.strip_suffix(')')).unwrap_or_default();
            argument.split([':', ' ']).next().is_some_and(|name| name.trim_matches('"') == column)
        };
        let serves = |index: &Index| match self {
            Self::Collation(name) => {
                index.first_collation.as_ref() == Some(name) && relation.covers(&index.columns[..1], &[column])
            }
            _ => index.first_expression.as_ref().is_some_and(lowers_it),
        };
        relation.indexes.iter().any(|index| !index.is_partial && serves(index))
    }

    /// SQL for a value as text that is equal for all spellings of one key.
    pub fn normalize(&self, value: &str) -> String {
        let text = format!("{value}::text COLLATE \"default\"");
        match self {
            Self::Exact => text,
            Self::Uuid | Self::IgnoresCase => format!("lower({text})"),
            Self::Padded(_) => format!("rtrim({text})"),
            Self::Collation(name) => format!("{value}::text COLLATE {name}"),
        }
    }

    /// The same for a key as its own row prints it. Leaves it as it is where it can, so that an index serves.
    pub fn normalize_printed(&self, key: &str) -> String {
        if *self == Self::IgnoresCase { self.normalize(key) } else { key.to_owned() }
    }
}
