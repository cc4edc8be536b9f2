openapi: 3.1.0
info:
  title: tenant-purge participant protocol
  version: "1"
  description: >-
    What a service implements to take part in purges. Each call is signed as Standard Webhooks describes, with the
    headers webhook-id, webhook-timestamp and webhook-signature. An answer may be at most 64 KiB.
security:
  - signature: []
paths:
  /manifest:
    post:
      operationId: manifest
      summary: Say which kinds of resource the service holds
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/Call" }
      responses:
        "200":
          description: The manifest. If it changes during a purge, that purge fails.
          content:
            application/json:
              schema:
                type: object
                required: [protocol, resources]
                properties:
                  protocol: { const: 1 }
                  resources:
                    type: array
                    minItems: 1
                    items: { type: string, pattern: "^[A-Za-z0-9._-]{1,63}$" }
        default: { $ref: "#/components/responses/Fault" }
  /remove:
    post:
      operationId: remove
      summary: Remove one bounded batch, if the tenant's standing is deleting. A call may be repeated
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/TenantCall" }
      responses:
        "200":
          description: What this batch did. With the status more, Retry-After delays the next call.
          content:
            application/json:
              schema:
                type: object
                required: [status]
                properties:
                  status: { enum: [more, done, not_applicable, blocked] }
                  removed: { $ref: "#/components/schemas/Counts" }
                  cursor: { type: [string, "null"], description: Sent back with the next call. }
                  reason: { $ref: "#/components/schemas/Reason" }
        default: { $ref: "#/components/responses/Fault" }
  /inventory:
    post:
      operationId: inventory
      summary: Count the tenant's resources that exist now
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/TenantCall" }
      responses:
        "200":
          description: A count for every resource of the manifest, or the reason why the service cannot count.
          content:
            application/json:
              schema:
                anyOf:
                  - type: object
                    required: [counts]
                    properties:
                      counts: { $ref: "#/components/schemas/Counts" }
                  - type: object
                    required: [status]
                    properties:
                      status: { const: blocked }
                      reason: { $ref: "#/components/schemas/Reason" }
        default: { $ref: "#/components/responses/Fault" }
components:
  securitySchemes:
    signature: { type: apiKey, in: header, name: webhook-signature }
  responses:
    Fault:
      description: 408, 429 and 5xx are tried again, after Retry-After. Any other status fails the purge.
  schemas:
    Call:
      type: object
      required: [protocol, operation, deployment]
      properties:
        protocol: { const: 1 }
        operation: { enum: [manifest, remove, inventory] }
        deployment: { type: string }
    TenantCall:
      allOf:
        - $ref: "#/components/schemas/Call"
        - type: object
          required: [tenant, request, ids, cursor]
          properties:
            tenant: { type: string }
            request: { type: [string, "null"], format: uuid, description: Null if no purge is running. }
            ids: { type: array, items: { type: string } }
            cursor: { type: [string, "null"] }
    Counts:
      type: object
      additionalProperties: { type: integer, minimum: 0, maximum: 1099511627776 }
    Reason:
      type: string
      description: Its first 500 characters are stored and shown, so it must hold no tenant data.
