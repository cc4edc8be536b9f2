# shellcheck shell=bash
# Builds the example in the stores that the environment names: the databases DATABASE_URL and CRM_DATABASE_URL,
# buckets whose names begin with $PLATFORM, and the folder $SUBSCRIPTIONS.

# Sends a signed request to the AWS service $1 with curl. The other arguments are passed to curl.
aws() {
  curl --silent --show-error --fail --noproxy '*' --aws-sigv4 "aws:amz:$AWS_REGION:$1" \
    --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${@:2}"
}

s3() {
  aws s3 --header 'content-type: application/octet-stream' "${@:2}" "$AWS_ENDPOINT_URL/$PLATFORM-$1"
}

cognito() {
  aws cognito-idp --header "x-amz-target: AWSCognitoIdentityProviderService.$1" \
    --header 'content-type: application/x-amz-json-1.1' --data "$2" "$AWS_ENDPOINT_URL_COGNITO_IDENTITY_PROVIDER/"
}

ses() {
  aws ses --header 'content-type: application/json' "${@:2}" "$AWS_ENDPOINT_URL_SESV2/v2/email/identities$1"
}

sql() {
  psql -XAtq -v ON_ERROR_STOP=1 "$@"
}

create_stores() {
  sql "$DATABASE_URL" -f app.sql
  sql "$CRM_DATABASE_URL" -f crm.sql
  s3 '{files,ai,ledger}' -X PUT
  s3 '{files,ai}?versioning=' -X PUT --data '<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>'
  s3 ai/body-common -X PUT --data 'a prompt that every workspace has sent'
} >/dev/null

# Adds a workspace to every store. Arguments: the workspace's id, its customer's id, and its name.
add_workspace() {
  local pool version identity=w$1.$PLATFORM.example.com
  pool=$(cognito CreateUserPool "{\"PoolName\": \"portal\", \"UserPoolTags\": {\"workspace\": \"$1\"}}" |
    grep -o "\"${AWS_REGION}_[0-9A-Za-z]*\"" | tr -d '"')
  cognito CreateUserPoolDomain "{\"UserPoolId\": \"$pool\", \"Domain\": \"$PLATFORM-$1\"}"
  ses '' --data "{\"EmailIdentity\": \"$identity\", \"Tags\": [{\"Key\": \"workspace\", \"Value\": \"$1\"}]}"
  sql "$DATABASE_URL" -c "CALL add_workspace($1, $2, '$3', '$pool', '$identity')"
  sql "$CRM_DATABASE_URL" -c "CALL add_workspace($1)"
  for version in first second; do
    s3 "files/{workspaces/$1/report,workspaces/$1/invoice,blobs/$1}-[1-5]" -X PUT --data "$version"
    s3 "ai/body-$1-[1-5]" -X PUT --data "$version"
  done
  touch "$SUBSCRIPTIONS/sub_$1_"{1,2}
} >/dev/null
